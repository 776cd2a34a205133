"""The kernel that packs row-major weights into the layouts of `layouts.slabs`, and unpacks them.

A thread takes 64 k of one row. Eight neighbouring threads take neighbouring rows, and so fill whole matrices.
"""

from nvfp4.cuda_kernels.common.weight_offsets import make_count_chunks, make_find_offsets
from nvfp4.cuda_kernels.host.layouts.panels import CHUNK_K, PANEL_ROWS
from nvfp4.cuda_kernels.host.specs import Repack, RepackArguments
from nvfp4.cuda_kernels.pack.weights_fragments import Source, find_source
from nvfp4.cuda_kernels.ptx import memory, threads
from nvfp4.cuda_kernels.runtime.numba_glue import DeviceFunction, device, static_map, u32, u64
from nvfp4.reference.formats import BLOCK, E2M1, E4M3, E4M3_NAN


@device
def _source(args: RepackArguments, panel: int, k: int) -> Source:
    row = threads.thread_index()
    return find_source(args, panel, row >> 4, (row >> 3) & 1, row & 7, k)


def build(spec: Repack, target: str) -> DeviceFunction:
    """Builds the kernel that packs one format into slabs, or the one that unpacks it."""
    layout, form = spec.layout, spec.layout.form
    if (form.element, form.nibble_order) != (E2M1, "low_first"):
        raise NotImplementedError(
            f"a slab holds E2M1 codes with the low nibble first, which {form.name} lacks"
        )
    packs = spec.direction == "pack"
    panels, slab_bytes, scale_bytes = layout.panels, layout.slab_bytes, layout.scale_bytes
    given_bytes = form.scale_bytes(CHUNK_K)
    may_be_signed = form.scale is E4M3
    count_chunks = make_count_chunks(layout)
    (find_codes, find_scales) = make_find_offsets(layout)
    k_per_byte = CHUNK_K // max(given_bytes, 1)

    @device
    def move_codes(i: int, args: RepackArguments, panel: int, chunk: int, slab: int, row: int) -> None:
        source = _source(args, panel, chunk * CHUNK_K + i * BLOCK).codes
        packed = slab + find_codes(chunk, row, i // 2) + u64(i % 2 * 8)
        if packs:
            memory.store_2(packed, memory.load_2(source) if source != 0 else (u32(0), u32(0)))
        elif source != 0:
            memory.store_2(source, memory.load_2(packed))

    @device
    def move_scale(i: int, args: RepackArguments, panel: int, chunk: int, packed: int) -> None:
        source = _source(args, panel, chunk * CHUNK_K + i * k_per_byte).scale if i < given_bytes else u64(0)
        if packs:
            scale = memory.load_byte(source) if source != 0 else u32(0)
            memory.store_byte(packed + u64(i), scale)
            if may_be_signed and scale > E4M3_NAN:
                memory.atomic_max(args.largest_scale, scale)
        elif source != 0:
            memory.store_byte(source, memory.load_byte(packed + u64(i)))

    all_codes = static_map(CHUNK_K // BLOCK, move_codes)
    all_scales = static_map(scale_bytes, move_scale)

    def kernel(args: RepackArguments) -> None:
        chunks = count_chunks(args.k)
        panel, chunk = u32(threads.cta_index() // chunks), u32(threads.cta_index() % chunks)
        slab = args.packed + u64(panel // panels) * u64(chunks) * u64(slab_bytes)
        row = u32(panel % panels * PANEL_ROWS + threads.thread_index())
        all_codes(args, panel, chunk, slab, row)
        all_scales(args, panel, chunk, slab + find_scales(chunks, chunk, row))

    return kernel
