"""Says which byte, lane or register holds each value, with maps that go both ways and draw themselves.

Nothing here needs a GPU. Only images need matplotlib. docs/layouts.md is the manual.
"""

from nvfp4.layout._capture import Capture
from nvfp4.layout._compare import Comparison, compare
from nvfp4.layout._designs import epilogue, epilogue_design
from nvfp4.layout._epilogue import Epilogue
from nvfp4.layout._fragment import Fragment, fragment
from nvfp4.layout._instructions import ldmatrix, mma, mma_scales, wgmma, wmma_gfx12
from nvfp4.layout._layout import Layout
from nvfp4.layout._memory import gate_up, microblocks, nibbles, scale_swizzle
from nvfp4.layout._moves import Moves, moves
from nvfp4.layout._picture import Picture
from nvfp4.layout._shared import SharedTile, shared_memory
from nvfp4.layout._tensor_memory import tmem_accumulator, tmem_load, tmem_scales

__all__ = [
    "Capture",
    "Comparison",
    "Epilogue",
    "Fragment",
    "Layout",
    "Moves",
    "Picture",
    "SharedTile",
    "compare",
    "epilogue",
    "epilogue_design",
    "fragment",
    "gate_up",
    "ldmatrix",
    "microblocks",
    "mma",
    "mma_scales",
    "moves",
    "nibbles",
    "scale_swizzle",
    "shared_memory",
    "tmem_accumulator",
    "tmem_load",
    "tmem_scales",
    "wgmma",
    "wmma_gfx12",
]
