"""Shows `1.0` in the reference where a signature has `DEFAULT_LEVEL`, and so on."""

import griffe


class RealDefaults(griffe.Extension):
    def on_function(self, *, func: griffe.Function, **_: object) -> None:
        for parameter in func.parameters:
            if str(parameter.default).startswith("DEFAULT_"):
                value = func.modules_collection[parameter.default.canonical_path].value
                while isinstance(value, griffe.ExprCall):
                    value = value.arguments[-1]
                parameter.default = value
