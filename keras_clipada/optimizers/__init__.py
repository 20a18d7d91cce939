"""The arguments of the optimizers. A class's signature says which of them it takes.

Args:
    learning_rate: The paper's gamma: a number or a Keras schedule.
    clip_level: The paper's lambda, the largest norm that is let through: a positive
        number, `"auto"` to raise 1 where that is too low, a `QuantileClipLevel`, a
        `RelativeClipLevel`, a Keras schedule, a `keras.Variable`, or `None` for no
        clipping. For AdaGrad and Adam, `"auto"` also scales gradients down while they
        are usually above both 1 and `b0`. For SGD, it also bounds the step.
    clip_mode: What one norm covers: `"global"` (all variables), `"variable"`, `"unit"`
        (one index of a variable's last axis) or `"coordinate"`. With
        `clip_level="auto"`, the default is `"global"` in every class.
    skip_above: A factor of at least 1. An update is skipped if its global norm is above
        that many times the largest that clipping would leave.
    eta: The weight of each squared gradient in b^2: a number >= 0, or `"lr_squared"`
        for the square of that step's learning rate.
    b0: The first value of b, which divides each step. In a class with delay, whose name
        ends in D, it must be positive.
    accumulator_mode: What one b covers: `"global"`, `"variable"` or `"coordinate"`.
        `"factored"` estimates each coordinate's b from one number for each row and each
        column of a kernel, which takes almost no memory.
    beta_1: Momentum: the decay of the gradients' average, in [0, 1). At 0 no slot is
        made.
    beta_2: The decay of b^2, in [0, 1).
    epsilon: Added to b. It may be 0, and 0 / 0 is then a zero step.
    bias_correction: Whether to make up for the averages starting at zero.
    learning_rate_multipliers: A dict from regular expressions to factors. The first
        that is found in a variable's `path` scales its step and its weight decay.
    rate_cap: `"auto"` lowers the rate of each variable whose steps would be too long
        for the size of its weights. A schedule still decays from there. A number sets
        how long they may be: `"auto"` is 0.5. `None` leaves the rate as it is.
    skip_nonfinite: Whether a NaN or an infinity in a gradient skips the update. In
        `fit`, it then stays out of the layers' state too.
    track_variables: Whether to keep each variable's norm, in `variable_norms`.
    jit_compile: On TensorFlow, whether XLA compiles the step. `"auto"` compiles it
        inside a `tf.function`, for at most 500 variables, where XLA can run it, and
        only for a process's first models: about 30 small ones. Other backends ignore
        it.
    **kwargs: Keras' options, such as `weight_decay` and `gradient_accumulation_steps`.
        In a class that clips, `clipnorm`, `global_clipnorm` and `clipvalue` are other
        ways to write `clip_level` and `clip_mode`.
"""
