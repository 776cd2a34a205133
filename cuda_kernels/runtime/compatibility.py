"""Says whether the installed toolkit suits the driver, and what it builds for a card."""

from nvfp4.cuda_kernels.runtime import toolchain

_OLDEST_DRIVER = 12  # Tensor maps arrived with CUDA 12.


class DriverTooOld(RuntimeError):
    """The driver cannot load what the installed packages build."""


def check_driver(driver: tuple[int, int], bindings: str) -> None:
    """Refuses packages of a later major release than the driver's. Within a release, any driver will do."""
    found = "the NVIDIA driver is for CUDA {}.{}".format(*driver)
    if driver[0] < _OLDEST_DRIVER:
        raise DriverTooOld(f"{found}, and nvfp4 needs CUDA {_OLDEST_DRIVER} or later; update the driver")
    packages = {"cuda-bindings": bindings}
    if toolchain.is_installed():
        packages["ptxas"] = toolchain.versions()["ptxas"]
    for name, version in packages.items():
        if int(version.partition(".")[0]) > driver[0]:
            # Where both toolkits' wheels are installed, the later one is found first.
            raise DriverTooOld(
                f"{found}, which is too old for {name} {version}; update the driver, or install the "
                "`cuda12` extra in place of `cuda`, in a new environment: pip install '.[cuda12]'"
            )


def architecture(capability: tuple[int, ...]) -> str:
    """Names the target that has all of a card's own instructions."""
    major, minor = capability
    return f"sm_{major}{minor}{'a' if major >= 9 else ''}"


def build_target(capability: tuple[int, ...]) -> str:
    """Returns the card's own target, or for a card that the toolkit lacks, one whose PTX runs on it."""
    own = architecture(capability)
    if capability < (8, 0) or not toolchain.is_installed() or own in toolchain.targets():
        return own
    # PTX for a target with no suffix is valid on every later card. sm_90 is the first with dependent launch.
    return "sm_90" if capability >= (9, 0) else "sm_80"
