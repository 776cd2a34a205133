"""Who a thread is, and how it waits for others."""

from nvfp4.cuda_kernels.runtime.numba_glue import DeviceFunction, asm
from nvfp4.cuda_kernels.runtime.toolchain import has_dependent_launch

thread_index = asm("mov.u32 $0, %tid.x;", "r", pure=True)
cta_threads = asm("mov.u32 $0, %ntid.x;", "r", pure=True)
cta_index = asm("mov.u32 $0, %ctaid.x;", "r", pure=True)
cta_count = asm("mov.u32 $0, %nctaid.x;", "r", pure=True)
# The clusters that split K span the whole y axis of the grid.
split_rank = asm("mov.u32 $0, %ctaid.y;", "r", pure=True)
split_count = asm("mov.u32 $0, %nctaid.y;", "r", pure=True)

# This returns lane 0's value. It proves to ptxas that the warp agrees, so branches on it cannot diverge.
warp_uniform = asm("shfl.sync.idx.b32 $0, $1, 0, 31, 0xffffffff;", "r", "r")
warp_max = asm("redux.sync.max.u32 $0, $1, 0xffffffff;", "r", "r")
warp_sum = asm("redux.sync.add.u32 $0, $1, 0xffffffff;", "r", "r")
from_lane = asm("shfl.sync.idx.b32 $0, $1, $2, 31, 0xffffffff;", "r", "rr")
from_quad_lane = asm(
    "shfl.sync.idx.b32 $0, $1, $2, 0x1c03, 0xffffffff;", "r", "rr"
)  # The index is among its own four lanes.
float_from_lane = asm("shfl.sync.idx.b32 $0, $1, $2, 31, 0xffffffff;", "f", "fr")
from_lower_lane = asm("shfl.sync.up.b32 $0, $1, $2, 0, 0xffffffff;", "r", "rr")  # (value, distance)
from_opposite_lane = asm("shfl.sync.bfly.b32 $0, $1, $2, 31, 0xffffffff;", "f", "fr")  # (value, bits to flip)
count_lanes = asm(
    "{.reg .pred p; setp.ne.u32 p, $1, 0; vote.sync.ballot.b32 $0, p, 0xffffffff; popc.b32 $0, $0;}", "r", "r"
)
# This returns 1 in one lane of a converged warp. ptxas then knows that a single thread issues what follows.
elect_one = asm("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 $0, 1, 0, p;}", "r")

cta_sync = asm("bar.sync 0;")
partial_sync = asm("bar.sync 1, $0;", "", "r")  # It takes how many of the CTA's threads meet.
team_sync = asm("bar.sync $0, $1;", "", "rr")  # (barrier, threads)
warp_sync = asm("bar.warp.sync 0xffffffff;")
# This waits for the cluster's threads that have not exited. A releasing arrival would flush global stores
# too, so it is relaxed, and shared-memory stores that others will read need the fence first.
cluster_sync = asm("barrier.cluster.arrive.relaxed; barrier.cluster.wait.acquire;")
shared_release_fence = asm("fence.release.sync_restrict::shared::cta.cluster;")
proxy_fence = asm("fence.proxy.async.shared::cta;")  # It orders ordinary accesses and TMA's.
# A consumer uses this before `wgmma` reads what `cp.async` has handed to a barrier.
acquire_proxy_fence = asm("fence.proxy.async::generic.acquire.sync_restrict::shared::cluster.cluster;")

# "mbarrier": a phase ends when its arrivals and its expected bytes are all in.
mbarrier_init = asm("mbarrier.init.shared::cta.b64 [$0], $1;", "", "rr")
mbarrier_init_fence = asm("fence.mbarrier_init.release.cluster; fence.proxy.async.shared::cta;")
mbarrier_arrive_expect = asm("mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], $1;", "", "rr")
mbarrier_arrive_if = asm(
    "{.reg .pred p; setp.ne.u32 p, $1, 0; @p mbarrier.arrive.shared::cta.b64 _, [$0];}", "", "rr"
)
# This arrives at the barrier's place in the cluster's first CTA.
mbarrier_arrive_at_leader_if = asm(
    "{.reg .pred p; .reg .b32 a; setp.ne.u32 p, $1, 0; mapa.shared::cluster.u32 a, $0, 0; "
    "@p mbarrier.arrive.shared::cluster.b64 _, [a];}",
    "",
    "rr",
)
# This arrives at its place in CTA 0 or 1 of the cluster, as the thread is even or odd.
mbarrier_arrive_in_pair_if = asm(
    "{.reg .pred p; .reg .b32 a; setp.ne.u32 p, $1, 0; mov.u32 a, %tid.x; and.b32 a, a, 1; "
    "mapa.shared::cluster.u32 a, $0, a; @p mbarrier.arrive.shared::cluster.b64 _, [a];}",
    "",
    "rr",
)
# This returns once the phase of this parity is over. A new barrier counts parity 1 as over.
mbarrier_wait = asm(
    "{.reg .pred p; retry: mbarrier.try_wait.parity.shared::cta.b64 p, [$0], $1; @!p bra retry;}", "", "rr"
)

# "griddepcontrol": wait until the stream's previous kernel has ended and its writes are visible.
wait_for_previous_kernel = asm("griddepcontrol.wait;")
# This also lets the next kernel's CTAs start early. Any sooner, and a whole chain could pile up.
follow_previous_kernel = asm("griddepcontrol.wait; griddepcontrol.launch_dependents;")
# A short kernel uses this, so that the GEMM after it can fetch weights while the one before it still runs.
lead_next_kernel = asm("griddepcontrol.launch_dependents; griddepcontrol.wait;")
no_instruction = asm("")


def make_follow_previous_kernel(target: str) -> DeviceFunction:
    """Returns `follow_previous_kernel` on a target that has dependent launch, and else no instruction."""
    return follow_previous_kernel if has_dependent_launch(target) else no_instruction


def register_exchange(fewer: int | None, more: int | None) -> tuple[DeviceFunction, DeviceFunction]:
    """Returns two functions for whole warpgroups: one hands registers back, and the other waits for them."""
    if fewer is None:
        return no_instruction, no_instruction
    return asm(f"setmaxnreg.dec.sync.aligned.u32 {fewer};"), asm(f"setmaxnreg.inc.sync.aligned.u32 {more};")
