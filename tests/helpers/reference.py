"""The paper's Algorithms 1 to 4 in float64 NumPy, written apart from the package.

It follows the paper's form, with one b^2 that starts at b0^2. Only bias correction,
which the paper does not spell out, separates b0 from the gradients.
"""

import numpy as np

# name: (family, clips, reweights, delays)
CLASSES = {
    "AdaGrad": ("AdaGrad", False, False, False),
    "AdaGradD": ("AdaGrad", False, False, True),
    "RAdaGrad": ("AdaGrad", False, True, False),
    "RAdaGradD": ("AdaGrad", False, True, True),
    "ClipAdaGrad": ("AdaGrad", True, False, False),
    "ClipAdaGradD": ("AdaGrad", True, False, True),
    "ClipRAdaGrad": ("AdaGrad", True, True, False),
    "ClipRAdaGradD": ("AdaGrad", True, True, True),
    "ClipSGD": ("SGD", True, False, False),
    "ClipAdam": ("Adam", True, False, False),
    "ClipAdamW": ("Adam", True, False, False),
    "ClipRAdam": ("Adam", True, True, False),
    "ClipRAdamD": ("Adam", True, True, True),
    "RAdamD": ("Adam", False, True, True),
}
MODES = ("global", "variable", "coordinate")
ACCUMULATORS = (*MODES, "factored")


def rms(array):
    return np.sqrt(np.mean(np.square(array, dtype="float64")))


def squared_norms(arrays, mode):
    if mode in ("coordinate", "factored"):
        return [a**2 for a in arrays]
    each = [np.sum(a**2) for a in arrays]
    return each if mode == "variable" else [sum(each)] * len(arrays)


def from_margins(s):
    """Return what the row and column sums of its squarest matrix tell of `s`."""
    views = [s.reshape(np.prod(s.shape[:cut]), -1) for cut in range(1, s.ndim)]
    table = min(views, key=lambda view: sum(view.shape), default=None)
    if table is None or sum(table.shape) >= s.size or not s.any():
        return s
    return np.outer(table.sum(1), table.sum(0) / table.sum()).reshape(s.shape)


def clip(arrays, level, mode):
    arrays = [np.asarray(a, "float64") for a in arrays]
    if level is None:
        return arrays
    norms = [np.sqrt(square) for square in squared_norms(arrays, mode)]
    return [
        a * level / np.maximum(n, level) for a, n in zip(arrays, norms, strict=True)
    ]


def run(
    name,
    weights,
    gradients,
    *,
    learning_rate,
    clip_level=None,
    clip_mode="global",
    eta=1.0,
    b0=1.0,
    accumulator_mode="global",
    beta_1=0.0,
    beta_2=None,
    epsilon=0.0,
    bias_correction=False,
    weight_decay=0.0,
    caps=None,
):
    """Return the weights after one update for each item of `gradients`.

    `caps` has a `reference_cap.Cap` for each variable.
    """
    family, _, _, delays = CLASSES[name]
    if family == "SGD":
        eta = 0.0
    x = [np.array(w, "float64") for w in weights]
    m = [0.0] * len(x)
    b2 = [b0**2] * len(x)
    for t, g in enumerate(gradients):
        gamma = learning_rate(t) if callable(learning_rate) else learning_rate
        eta_t = gamma**2 if eta == "lr_squared" else eta
        epsilon_t = epsilon(t) if callable(epsilon) else epsilon
        c = clip(g, clip_level, clip_mode)
        shares, before = [1.0] * len(x), list(b2)
        for i, square in enumerate(squared_norms(c, accumulator_mode)):
            m[i] = beta_1 * m[i] + (1 - beta_1) * c[i]
            previous = b2[i]
            if family == "Adam":
                b2[i] = beta_2 * b2[i] + eta_t * (1 - beta_2) * square
            else:
                b2[i] = b2[i] + eta_t * square
            used, n = (previous, t) if delays else (b2[i], t + 1)
            if accumulator_mode == "factored":
                decay = 1 if family == "AdaGrad" else beta_2
                start = decay**n * b0**2
                used = start + from_margins(np.maximum(used - start, 0) + 0 * square)
            eps, bias = epsilon_t, 1.0
            if bias_correction:
                bias = 1 - beta_1 ** (t + 1)
                if n:
                    start = beta_2**n * b0**2
                    used = start + (used - start) / (1 - beta_2**n)
                    eps = epsilon_t / np.sqrt(1 - beta_2**n)
            divisor = bias * (np.sqrt(used) + eps)
            if accumulator_mode == "factored":
                most = 6 if family == "Adam" else np.sqrt((1 - beta_1) / (1 + beta_1))
                limit = most / np.sqrt(eta_t) * divisor
                m[i] = np.clip(m[i], -limit, limit)
            if caps:
                length = rms(c[i]) / (np.sqrt(np.mean(used)) + eps)
                is_plain = (family, eta, b0, delays) == ("Adam", 1, 0, False)
                if is_plain and accumulator_mode in ("coordinate", "factored"):
                    length = 1
                norm = np.sqrt(squared_norms(g, "global")[0])
                shares[i] = caps[i].share(gamma, length, x[i], g[i], norm)
            x[i] = x[i] * (1 - shares[i] * gamma * weight_decay)
            x[i] = x[i] - shares[i] * gamma * m[i] / divisor
        if caps and eta == "lr_squared" and accumulator_mode in ("global", "variable"):
            taken = [share * each for share, each in zip(shares, c, strict=True)]
            kept, new = (beta_2, 1 - beta_2) if family == "Adam" else (1, 1)
            pairs = zip(before, squared_norms(taken, accumulator_mode), strict=True)
            b2 = [kept * old + new * eta_t * square for old, square in pairs]
    return x
