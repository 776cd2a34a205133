"""Who a thread is, and how it waits for others."""

from nvfp4.cuda_kernels.runtime.numba_glue import DeviceFunction, asm

thread_index = asm("mov.u32 $0, %tid.x;", "r", pure=True)
block_threads = asm("mov.u32 $0, %ntid.x;", "r", pure=True)
block_index = asm("mov.u32 $0, %ctaid.x;", "r", pure=True)
block_count = asm("mov.u32 $0, %nctaid.x;", "r", pure=True)
# Clusters span the whole y axis of the grid.
cluster_rank = asm("mov.u32 $0, %ctaid.y;", "r", pure=True)
cluster_size = asm("mov.u32 $0, %nctaid.y;", "r", pure=True)

# Lane 0's value. It proves to ptxas that the warp agrees, so branches on it cannot diverge.
warp_uniform = asm("shfl.sync.idx.b32 $0, $1, 0, 31, 0xffffffff;", "r", "r")
warp_max = asm("redux.sync.max.u32 $0, $1, 0xffffffff;", "r", "r")
# 1 in one lane of a converged warp. ptxas then knows that a single thread issues what follows.
elect_one = asm("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 $0, 1, 0, p;}", "r")

block_sync = asm("bar.sync 0;")
partial_sync = asm("bar.sync 1, $0;", "", "r")  # among this many of the block's threads
# Among the cluster's threads that have not exited. A releasing arrival would flush global stores too,
# so it is relaxed, and shared-memory stores that others will read need the fence first.
cluster_sync = asm("barrier.cluster.arrive.relaxed; barrier.cluster.wait.acquire;")
shared_release_fence = asm("fence.release.sync_restrict::shared::cta.cluster;")

# "mbarrier": a phase ends when its arrivals and its expected bytes are all in.
mbarrier_init = asm("mbarrier.init.shared::cta.b64 [$0], $1;", "", "rr")
mbarrier_init_fence = asm("fence.mbarrier_init.release.cluster; fence.proxy.async.shared::cta;")
mbarrier_arrive_expect = asm("mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], $1;", "", "rr")
mbarrier_arrive_if = asm(
    "{.reg .pred p; setp.ne.u32 p, $1, 0; @p mbarrier.arrive.shared::cta.b64 _, [$0];}", "", "rr"
)
# Returns once the phase of this parity is over. A new barrier counts parity 1 as over.
mbarrier_wait = asm(
    "{.reg .pred p; retry: mbarrier.try_wait.parity.shared::cta.b64 p, [$0], $1; @!p bra retry;}", "", "rr"
)

# "griddepcontrol": wait until the stream's previous kernel has ended and its writes are visible,
# and let the next kernel's blocks start early.
wait_for_previous_kernel = asm("griddepcontrol.wait;")
start_next_kernel = asm("griddepcontrol.launch_dependents;")
no_instruction = asm("")


def set_registers(count: int | None, direction: str) -> DeviceFunction:
    """For a whole warpgroup: "dec" hands registers back and "inc" waits for them."""
    return no_instruction if count is None else asm(f"setmaxnreg.{direction}.sync.aligned.u32 {count};")
