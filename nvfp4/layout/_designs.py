"""Epilogues to diagnose: those of our kernels, and those that a user describes."""

from collections.abc import Sequence

import numpy as np

from nvfp4.cuda_kernels.host.families import FAMILIES
from nvfp4.cuda_kernels.host.tiles import Tile, sm90
from nvfp4.layout._checks import cells, one_of, sizes, whole
from nvfp4.layout._epilogue import Epilogue
from nvfp4.layout._fragment import WARP
from nvfp4.layout._instructions import mma, wmma_gfx12
from nvfp4.layout._memory import gate_up
from nvfp4.layout._tensor_memory import LANES, LOADS, tmem_load
from nvfp4.reference.formats import BLOCK

INSTRUCTIONS = ("tcgen05", "wgmma", "mma", "wmma_gfx12")
_WARP_ROWS = {"tcgen05": 32, "wgmma": 16}  # The hardware fixes these, in warpgroups of four warps.
# No call takes these tiles now, but released programs may ask for their epilogues.
_RETIRED = {
    "sm90": (sm90.HALF_PAIR, sm90.Sm90Tile(128, 128, strips=1, chunks=2, stages=5)),
    "sm90_fp8": (sm90.Fp8Tile(16, 192, strips=1, chunks=4, stages=3, commit_steps=2),),
}


def _find_tile(backend: str, tile: str | Sequence[int] | None) -> Tile:
    family = FAMILIES[one_of(backend, "backend", FAMILIES)]
    own = family.tiles
    if tile is None:
        return own[0]
    wanted = "x".join(map(str, tile)) if isinstance(tile, Sequence) and not isinstance(tile, str) else tile
    for each in (*family.tiles_for(None), *family.tiles_for("fp8"), *_RETIRED.get(backend, ())):
        if wanted in (str(each), f"{each.tokens}x{each.rows}"):
            return each
    raise ValueError(
        f"tile={tile!r} is not one of the {backend} kernel's; choose from {', '.join(map(str, own))}, "
        "or describe a design of your own"
    )


def epilogue(backend: str, tile: str | Sequence[int] | None = None) -> Epilogue:
    """Returns the fused epilogue of one of our kernels. A plan's is `epilogue(plan.kernel, plan.tile)`.

    Args:
        backend: the kernel's name: "sm80", "sm90", "sm100" or "sm120", or a further one, such as "sm90_fp8".
        tile: tokens x weight rows, with or without a stage's k, as "64x128" or (64, 128, 128).
            The default is the kernel's first.
    """
    found = _find_tile(backend, tile)
    token, output = cells(found.tokens, found.rows // 2)
    panel, g, strip = output // BLOCK, output % BLOCK // 2, output % 2  # See host/layouts/panels.py.
    cta, panel = np.divmod(panel, found.panels // found.ctas)
    across = found.panels // found.ctas * 2 // found.strips  # This many warps have the same tokens.
    warp = (2 * panel + strip) // found.strips + token // found.warp_tokens * across
    thread = cta * found.consumer_threads + warp * WARP + 4 * g + token // found.quads(False).lane_step % 4
    subtile = token // 8 * found.rows + output // BLOCK * 2 + strip
    notes = ["A subtile is one 16 x 8 fragment: 8 gate rows and their 8 up rows, by 8 tokens."]
    if found.ctas > 1:
        notes.append(f"Threads from {found.consumer_threads} up are those of the pair's second CTA.")
    return Epilogue(f"{backend} tile {found}", np.stack([thread] * 2), np.stack([subtile] * 2), notes)


def _warp_tile(
    instruction: str, tile: tuple[int, int], warps: int, given: str | Sequence[int] | None
) -> tuple[int, int]:
    rows, columns = tile
    if given is None:
        height = _WARP_ROWS.get(instruction, rows // int(np.gcd(warps, rows // 16)))
        width = columns * int(np.gcd(warps, rows // height)) // warps
    else:
        height, width = sizes(given, "warp_tile")
    if height != _WARP_ROWS.get(instruction, height) or height % 16:
        rule = _WARP_ROWS.get(instruction, "a multiple of 16")
        raise ValueError(
            f"warp_tile={given!r} has {height} rows, but a {instruction} warp has {rule}; pass that"
        )
    if not width or rows % height or columns % width or rows // height * (columns // width) % warps:
        raise ValueError(
            f"a {rows} x {columns} tile does not divide evenly among {warps} warps in pieces of "
            f"{height} x {width}; change threads or warp_tile"
        )
    return height, width


def epilogue_design(
    instruction: str,
    tile: str | Sequence[int],
    threads: int = 128,
    subtile: int | None = None,
    *,
    group: int | None = None,
    weights: str = "n",
    load: str | None = None,
    warp_tile: str | Sequence[int] | None = None,
) -> Epilogue:
    """The fused epilogue of a kernel that you describe.

    Args:
        instruction: "tcgen05", "wgmma", "mma" or "wmma_gfx12".
        tile: one block's accumulator, M x N, with gate and up counted separately.
        threads: that run the epilogue.
        subtile: the columns that a warp takes at a time, one fragment high. 8, or 16 for gfx12.
        group: how many gate rows of the weight come before as many up rows. By default, a subtile's width.
        weights: the accumulator's axis that runs along the weight's rows, "n" or "m". Tokens take the other.
        load: the shape of `tcgen05.ld`; "32x32b" by default.
        warp_tile: the piece that a warp takes. Pieces go to the warps in turn, down and then across.
            By default warps divide the rows as far as they can, and then the columns.
    """
    grouped = one_of(instruction, "instruction", INSTRUCTIONS) in _WARP_ROWS
    if instruction == "tcgen05":
        atom = tmem_load(one_of(load or "32x32b", "load", LOADS), 1)
    elif load is not None:
        raise ValueError(f"load={load!r} is a shape of tcgen05.ld, which {instruction} has not; leave it out")
    else:
        atom = wmma_gfx12() if instruction == "wmma_gfx12" else mma()
    (rows, columns), (atom_rows, atom_columns) = sizes(tile, "tile"), atom.shape
    if instruction == "tcgen05" and rows != LANES:
        raise ValueError(
            f"tile={tile!r} has M={rows}, but only {LANES} is modelled; describe one block's rows"
        )
    whole(rows, "the tile's M", 64 if grouped else 16)
    whole(columns, "the tile's N", max(atom_columns, 8), most=512)
    warps = whole(threads, "threads", 4 * WARP if grouped else WARP, most=1024) // WARP
    height, width = _warp_tile(instruction, (rows, columns), warps, warp_tile)
    subtile = whole(max(atom_columns, 8) if subtile is None else subtile, "subtile", atom_columns)
    if width % subtile:
        raise ValueError(
            f"subtile={subtile} does not divide a warp's {width} columns; pass a width that does"
        )
    row, column = cells(rows, columns)
    warp = (row // height + rows // height * (column // width)) % warps
    thread = warp * WARP + atom.locate(row % atom_rows, column % atom_columns).lane
    number = column // subtile * rows + row // atom_rows
    if one_of(weights, "weights", ("n", "m")) == "m":
        thread, number = thread.T, number.T
    group, count = whole(subtile if group is None else group, "group"), thread.shape[1]
    if count % (2 * group):
        raise ValueError(
            f"group={group} does not cut the tile's {count} weight rows into pairs of gate and up groups; "
            f"pass a divisor of {count // 2}"
        )
    fused = gate_up(count // 2, group).locate().row
    read = f", read by tcgen05.ld.{load or '32x32b'}" if instruction == "tcgen05" else ""
    notes = [
        f"A subtile is {atom_rows} x {subtile}{read}. Gate and up alternate every {group} along {weights}."
    ]
    name = f"{instruction} tile {rows}x{columns}"
    return Epilogue(name, thread[:, fused].swapaxes(0, 1), number[:, fused].swapaxes(0, 1), notes)
