"""Which kernel runs a language: one of our own, or any that is installed for Jupyter."""

import sys

from jupyter_client.kernelspec import NATIVE_KERNEL_NAME, KernelSpec, KernelSpecManager

from .refusal import invalid

# These take variables with each cell. See `kernels/variables.py`.
OWN = ("python", "bash", "javascript")
ALIASES = {"python3": "python", "js": "javascript", "ts": "typescript"}


def named(name: str | None) -> str:
    """The language that a request means, if there is a kernel for it."""
    language = (name or "python").strip().lower()
    language = ALIASES.get(language, language)
    if language in OWN or language in _installed():
        return language
    there = ", ".join(sorted({*OWN, *_installed()}))
    raise invalid(
        f"this sandbox has no kernel for the language {language[:40]!r}. "
        f"It runs {there}; install a Jupyter kernel for any other"
    )


def _installed() -> dict[str, str]:
    """The names of the system's kernels, by their language."""
    # Describing Jupyter's own would import IPython, which takes long.
    specs = KernelSpecManager(ensure_native_kernel=False)
    names = specs.find_kernel_specs().keys() - {NATIVE_KERNEL_NAME}
    return {
        specs.get_kernel_spec(name).language.lower(): name for name in sorted(names)
    }


def kernel_spec(language: str) -> KernelSpec:
    if language not in OWN:
        return KernelSpecManager().get_kernel_spec(_installed()[language])
    # With -P, no file in the context's folder can stand in for a module of the kernel.
    program = [sys.executable, "-P", "-m", f"{__package__}.kernels.{language}"]
    return KernelSpec(argv=[*program, "-f", "{connection_file}"])
