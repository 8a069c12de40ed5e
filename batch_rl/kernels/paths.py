import contextlib
from batch_rl.errors import UserError


def resolve_path(requested: str) -> tuple[str, str | None]:
    if requested not in ("auto", "xla"):
        raise UserError("The sparse kernels are not built.")
    return "xla", None


def instruction_set() -> str:
    return "none"


@contextlib.contextmanager
def use_path(path):
    yield
