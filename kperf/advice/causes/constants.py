"""The thresholds and factors with which a slow kernel is diagnosed, and its time after the fix is predicted.

Each constant is marked with its origin:

- [hardware] follows from the architecture.
- [judgement] was chosen while the rules were written against the development set, which is nine memory-bound CUDA
  kernels on an H100. No measurement of the constant itself is on record: only the resulting predictions were checked.
- [adjusted] is a judgement that was added after a wrong diagnosis on the held-out set.
- [fitted] was chosen with measured times in view: those of the public programs in benchmarks/answers/wild-cuda.csv, and
  of benchmarks/programs/classics.cu.

A utilization is a share of a unit's peak throughput. A constant named `…_LEFT` is the share of a unit's work that
remains after the fix.
"""

from kperf.records import Estimate

SECTOR_BYTES = 32  # [hardware]
WARP_SIZE = 32  # [hardware]
SECTORS_PER_LINE = 4  # [hardware]
MAX_ACCESS_BYTES = 16  # [hardware] per thread, as in a float4

# When a symptom counts as the cause
MIN_SPEEDUP = 1.2  # [judgement] a smaller one is not worth a finding
MIN_SPEEDUP_OF_SECOND_CAUSE = 1.1  # [fitted]
MIN_EXPLAINED_SHARE = 0.25  # [judgement] of the distance to the floor, which the fix must save
MIN_SHARE_OF_BEST_GAIN = 0.7  # [judgement] a more specific cause is preferred if it saves this much of the largest gain
LEADING_SPEEDUP_RATIO = (
    2  # [judgement] of two causes with one fix, one that gains this multiple alone names the finding
)

# How a kernel is classified
MAIN_KERNEL_SHARE = 0.8  # [judgement] of a row's time; above it, the row's floor is taken to be the kernel's
BUSY_UTILIZATION = 0.55  # [judgement] if no unit reaches it, the kernel is latency-bound
LEADING_UTILIZATION = 0.4  # [judgement] the busiest unit is taken for the limit from here on
NEARLY_BUSIEST = 0.85  # [judgement] of the busiest unit's utilization; DRAM traffic keeps L2 a little busier than DRAM
MIN_TENSOR_CORE_PCT = 2  # [judgement] above it, the kernel is treated as a GEMM
MIN_FMA_SHARE_OF_MATMUL = 0.6  # [fitted] of its instructions; so is a kernel with this many FMAs

# What a fixed kernel reaches
MEMORY_UTILIZATION = Estimate(0.76, 0.88, 0.93)  # [judgement] of DRAM, L2 or L1, with no other bottleneck
SM_UTILIZATION = Estimate(0.55, 0.78, 0.92)  # [judgement] the same for the SMs
SPEEDUP_EXPONENT = Estimate(0.6, 1, 1)  # [judgement] the low scenario reaches only this power of the possible speedup
RAMP_US = Estimate(5.0, 3.5, 1.0)  # [fitted] for the first and last waves, which do not fill the GPU
REWRITE_SLOWDOWN = Estimate(1.5, 1.25, 1)  # [fitted] for two faults at once, or for tiling
MIN_KERNEL_US = Estimate(8.0, 5.0, 3.0)  # [judgement] spreading the work may take a second launch

# Too few blocks
MAX_BLOCKS_PER_SM = 0.75  # [judgement] a grid of this size or less leaves SMs idle
SMALL_GRID_WAVES = 0.5  # [judgement] a grid below this may cover all SMs, but with too few warps
SMALL_GRID_OCCUPANCY = 0.25  # [judgement] of all the GPU's warp slots
TARGET_OCCUPANCY = 0.75  # [judgement] after the fix, also of low occupancy
# Without a floor or counters, the work is unknown and a few SMs may already saturate memory, so expect less.
UNKNOWN_WORK_DISCOUNT = 3  # [judgement] divides the possible speedup
UNKNOWN_GEMM_DISCOUNT = 5  # [judgement]
UNKNOWN_WORK_MAX_SPEEDUP = Estimate(1.5, 6, 60)  # [judgement]
UNKNOWN_WORK_LOW_EXPONENT = 0.5  # [judgement] the low scenario reaches this power of the discounted speedup
UNKNOWN_WORK_HIGH_FACTOR = 2  # [judgement] the high scenario reaches this multiple of it

# Atomic contention
MIN_SHARED_ATOMIC_PCT = 25  # [judgement] utilization of shared memory by atomics
MIN_L2_ATOMIC_PCT = 15  # [judgement] utilization of the busiest L2 slice by atomics
MIN_ATOMIC_REQUEST_SHARE = 0.2  # [judgement] of the global memory requests
ATOMICS_CACHE_LEFT = 0.25  # [judgement]
SHARED_ATOMICS_SM_LEFT = 0.5  # [judgement]

# Unintended double precision
MIN_FP64_PCT = 25  # [judgement] utilization of the fp64 pipeline
MIN_FP64_PCT_IF_SM_BUSY = 10  # [adjusted] conversions to and from double may keep another pipeline busier
PLAIN_FP64_RATIO = 1.4  # [judgement] of fp64 to issue utilization; below it, the kernel calls functions such as exp
FP64_FUNCTIONS_LEFT = 0.25  # [judgement] double-precision functions take many more instructions than float ones
# Where a kernel's parameters do not show its arrays, one of these must hold.
MIN_FP32_BESIDE_FP64 = 0.1  # [judgement] of its fp64 FLOPs; an fp64 division has a few fp32 instructions too
MIN_CONVERSIONS_BESIDE_FP64 = (
    0.2  # [judgement] utilization of the special function unit, over that of the fp64 pipeline
)

# Local memory and register spills
MAX_GLOBAL_SHARE_IF_BUSY = 0.75  # [judgement] of the global and local sectors together
MAX_GLOBAL_SHARE = 0.5  # [judgement] the same, for a latency-bound kernel
LOCAL_MEMORY_SPEEDUP_MARGIN = 1.15  # [judgement] the speedup may exceed the reduction in traffic by this factor
LOCAL_MEMORY_MIN_SM_LEFT = 0.4  # [judgement]
MIN_SCRATCH_TRAFFIC_RATIO = 1.3  # [judgement] of measured to necessary DRAM traffic, on AMD
SCRATCH_L1_LEFT = 0.5  # [judgement]

# Shared memory bank conflicts
MIN_CONFLICT_SHARE = 0.2  # [judgement] of the kernel's time
MIN_CONFLICT_WAYS = 1.5  # [judgement] ratio of actual to ideal wavefronts
MIN_TIME_LEFT_BY_PADDING = 0.02  # [judgement] caps the speedup at 50

# Uncoalesced accesses
MIN_SECTOR_RATIO = 1.5  # [judgement] of actual to ideal sectors

# Low occupancy
LOW_OCCUPANCY_PCT = 34  # [judgement] just above a third; counters confirm that the kernel is latency-bound
LOW_OCCUPANCY_PCT_WITHOUT_COUNTERS = 25  # [judgement]
LOW_OCCUPANCY_PCT_OF_TINY_BLOCKS = 50  # [hardware] what blocks of one warp reach on most GPUs

# Tail effect
MAX_TAIL_WAVES = 4  # [judgement] with more waves, the last one matters little
MAX_TAIL_UTILIZATION = 0.8  # [judgement] the share of the time in which the average SM has work
TAIL_EXPONENT = Estimate(0.5, 0.92, 1)  # [judgement] the time shrinks by this power of that share

# Repeated loads from DRAM
# [judgement] A second pass over rows that do not fit in the cache gives 1.5, and often cannot be avoided.
MIN_DRAM_REREAD_RATIO = 1.55
TWO_PASS_RATIO = 1.5  # [fitted] so that much is expected to remain after the fix
MIN_READS_OF_ALLOCATIONS = 1.15  # [judgement] DRAM reads over allocated bytes; the margin is for ECC and page tables
DRAM_REUSE_SPEEDUP_MARGIN = 1.1  # [judgement] the speedup may exceed the reduction in traffic by this factor

# Repeated loads from L1 or L2
MIN_CACHE_REREAD_RATIO = 3  # [judgement] of requested to necessary bytes
MAX_INSTRUCTIONS_PER_LOAD = 15  # [adjusted] with more per request, L1 may be busy as shared memory instead
INSTRUCTIONS_OF_A_LOAD = 2  # [judgement] with its address
SHARED_TILE_SPEEDUP = 1.15  # [fitted] the low scenario: a tile alone, since L1 is the same memory
CACHE_REUSE_MAX_SPEEDUP = 5  # [judgement]
CACHE_REUSE_MIN_CACHE_LEFT = 1 / 8  # [judgement]
CACHE_REUSE_MIN_SM_LEFT = 1 / 4  # [judgement]

# Repeated loads from shared memory
MIN_TILE_READS = 3  # [judgement] shared loads per shared store, in a kernel that computes from a tile
MIN_FMAS_PER_SHARED_LOAD = 0.4  # [judgement] with fewer, shared memory holds a lookup table or the data of a sort
MAX_FMAS_PER_SHARED_LOAD = 4  # [hardware] an SM issues four warps' FMAs a cycle, but serves one shared load
TILED_FMAS_PER_SHARED_LOAD = 8  # [judgement] after the fix
REGISTER_TILE_EXPONENT = 0.45  # [judgement] the speedup is this power of the reduction in shared loads
VECTORIZED_TILES_SPEEDUP = 1.25  # [fitted]
VECTORIZED_TILES_L1_LEFT = 0.75  # [fitted]

# Divergence
CONVERGED_THREADS = 30  # [judgement] per warp; bounds checks predicate some off in any kernel
MAX_DIVERGENT_THREADS = 24  # [judgement] per warp, on average
USUAL_BLOCK_THREADS = 128  # [judgement]
CONVERGENCE_EXPONENT = 0.7  # [judgement] regrouping the work gains this power of the ideal speedup
# [judgement] Halving the active warps at each level takes under 3 shared stores per warp. Keeping all takes about 7.
MIN_INTERLEAVED_STORES_PER_LOAD = 4.5
CONVERGED_REDUCTION_LEFT = 0.55  # [judgement]

# Too little work per thread
MAX_LOADS_OF_A_LIGHT_THREAD = 4  # [judgement] global loads
MIN_INSTRUCTIONS_PER_LIGHT_LOAD = 12  # [judgement] a plain streaming kernel has fewer
MAX_TREE_INSTRUCTIONS = 600  # [judgement] per thread; with more, the time goes into arithmetic on the element
MIN_WAVES_TO_COARSEN = 2  # [judgement] with fewer, a smaller grid would not fill the GPU
MAX_STORED_SHARE_OF_REDUCTION = 1 / 8  # [judgement] of the global sectors
MIN_TREE_STORES_PER_LOAD = 2  # [judgement] shared stores per global load; a kernel that only stages its data has one
COARSENED_REDUCTION_LEFT = 1 / 8  # [judgement]
COARSENED_SCAN_LEFT = 1 / 3  # [judgement]

# Unvectorized accesses
STREAMING_RATIO_RANGE = (0.5, 2)  # [judgement] of requested to DRAM bytes, in a kernel that streams its data
MAX_STREAMING_INSTRUCTIONS = 25  # [judgement] per global memory request
NARROW_ACCESS_BYTES = 2.5  # [judgement] covers 1-byte and 2-byte accesses
MAX_NARROW_STREAMING_RATIO = 4  # [adjusted] such a kernel may also read a table that stays in the cache
WORD_ACCESS_BYTES = 4.5  # [judgement] 4-byte accesses can saturate memory, so they count only if the warps stall
MIN_MEMORY_STALL_PCT = 60  # [judgement]
MIN_ACHIEVED_OCCUPANCY_PCT = 40  # [judgement] below it, the stalls are blamed on occupancy instead
SATURATING_ACCESS_BYTES = 8  # [judgement] the speedup is at most this width over the current one
VECTORIZED_MIN_L1_LEFT = 1 / 8  # [judgement]
VECTORIZED_SM_FACTOR = 2  # [judgement] the SMs keep this multiple of the share of work that L1 keeps
