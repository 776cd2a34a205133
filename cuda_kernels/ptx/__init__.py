"""Every inline PTX string, as device functions. Section names are those of the PTX ISA."""
