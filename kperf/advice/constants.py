"""The constants behind the predicted gains, with their origins.

Unless a comment says otherwise, they were measured with PyTorch 2.11 on H100 and H200 GPUs, by tracing programs before
and after a fix: the development set and the programs in benchmarks/programs. The efficiency that each kind of kernel
usually reaches is in data/efficiencies.toml.

A constant named `LEFT_…` is the share of a time that remains after the fix.
"""

from kperf.records import Estimate

# Launches, measured between the nodes of a CUDA graph.
GRAPH_GAP_US = Estimate(1.2, 0.45, 0.0)
SHORTEST_KERNEL_US = 2.5
MIN_COMPUTE_BOUND_SOL = 0.3  # the slowest compute-bound fp32 GEMM reached 0.44 of its speed of light

# Shares of a call's time, for traces that have no shapes.
LEFT_BY_ALIGNMENT = Estimate(0.45, 0.22, 0.12)  # measured: 0.13 with an odd size, and 0.33 with an even one
LEFT_BY_CHANNELS_LAST_NORM = Estimate(0.65, 0.4, 0.2)
LEFT_BY_FUSED_ATTENTION = Estimate(0.35, 0.14, 0.02)
LEFT_BY_FUSED_ADAM = Estimate(0.6, 0.41, 0.33)
LEFT_BY_FUSED_OPTIMIZER = Estimate(0.9, 0.65, 0.45)  # for other optimizers; SGD with momentum makes 5 passes, not 8
LEFT_IN_16_BITS = Estimate(1.0, 0.65, 0.5)  # of an activation function, a batch norm or a pooling op
# Of the host's time for a GEMM under autocast, besides one cast. It made a host-bound ViT's step 26 % longer.
AUTOCAST_HOST_FACTOR = Estimate(2.8, 1.0, 1.0)
LEFT_OF_A_CONVOLUTION = Estimate(1.15, 0.95, 0.8)  # not counting its transposes, which are removed

# torch.compile turned each chain of small ops into one or two kernels, which took this multiple of the chain's longest
# op. The low scenario covers Hugging Face models, which lose their causal attention kernel when they are compiled.
FUSED_CHAIN_FACTOR = Estimate(2.9, 1.25, 0.8)
# Default `torch.compile` saves little on the host: Python still launches each generated kernel, and checks the guards.
# Host-bound public scripts saved from -0.2 to all of the host's time for their fused ops.
LEFT_OF_A_FUSED_LAUNCH = Estimate(1.15, 0.25, 0.0)
COMPILED_PASS_US = Estimate(1500, 1000, 0)  # the host's time to enter and leave a compiled forward and backward pass
COMPILED_CALL_US = Estimate(300, 150, 0)  # the same for a call with no backward pass
# Graphs leave this for each parameter: its address is checked, and its gradient is accumulated in eager mode.
GRAPHED_PARAMETER_US = Estimate(40, 15, 0)
USUAL_LAUNCH_US = 40  # the host's time per eager launch where that was measured; a slower host needs longer for both
SLOW_NORM_PCT = 25  # PyTorch's layer norm stays below this SOL on rows of fewer than about 200 elements

# Shares of the host's time per batch.
LEFT_OF_A_LOADER = Estimate(0.15, 0.02, 0.0)  # once a loader without workers has enough of them
LEFT_OF_HOST_WORK = Estimate(0.6, 0.1, 0.0)  # if the trace does not show what the host does, or the loader has workers
LEFT_BY_CHEAPER_SAMPLES = Estimate(1.0, 0.5, 0.2)  # once every core has a worker; a target, since there is no recipe
# A loader's rate grows with this power of its workers. A judgement: they share cores, memory and the disk.
WORKER_SCALING = Estimate(0.6, 0.85, 1.0)

# Shares of a long pause inside a library's op.
LEFT_OF_A_CUDNN_PLAN = Estimate(0.15, 0.02, 0.0)  # a decode step went from 51 to 16 ms once its plans were cached
LEFT_OF_A_LIBRARY_PAUSE = Estimate(1.0, 0.1, 0.0)  # the trace does not show why the library is slow

MARGIN = 0.15  # a range extends at least this far to each side, because a gain is the difference of two noisy times
# And at least this share of the time in which the GPU waits for the host. Two processes of one public script differed
# by 5 % in the median, and by up to 15 %.
HOST_NOISE = 0.1
LOADER_NOISE = 0.2  # the same where a loader's workers set the pace
DEFAULT_HOST_LINK_GBS = 32  # PCIe 4, for a GPU whose profile has no host link
OVERLAPPED_COPY_SHARE = Estimate(0.5, 0.9, 1.0)  # the share of a copy that a second stream hides; a judgement
HOST_US_PER_GRAPH_NODE = Estimate(2.0, 0.9, 0.0)  # replaying 376 nodes took the host 326 µs, with the profiler on
LEFT_OF_A_READ = Estimate(1.0, 0.5, 0.0)  # of the host's time around `.item()`, once the value stays on the GPU

# There is no recipe for tuning, so these are targets: the share of the speed of light that a kernel might reach.
TUNED = Estimate(0.5, 0.8, 1.0)
# Of the int8 peak, for a GEMM that must unpack and rescale its weights every 32 elements. llama.cpp's reach 0.08 to
# 0.15 on an H100. The high end is the usual 16-bit library GEMM, which dequantized weights could use.
TUNED_BLOCK_QUANTIZED = Estimate(0.1, 0.2, 0.38)
REPLACED = Estimate(0.2, 0.45, 0.8)  # for a library kernel that is replaced by another
MIN_LIBRARY_SOL_PCT = (
    12  # a library kernel above this SOL is left alone: attention's backward pass, for one, reaches 20 to 30 %
)

# Attention with `is_causal=True` skips the masked half and reads no mask. cuDNN's forward pass kept 0.28 of its time.
LEFT_BY_CAUSAL_FLAG = Estimate(0.55, 0.35, 0.22)

# Multi-GPU jobs. These are assumptions that have not been measured, because that needs several GPUs.
HIDDEN_BEHIND_BACKWARD = Estimate(0.4, 0.7, 0.95)  # the share of an exposed transfer that overlapping hides
HIDDEN_IN_A_LAYER = Estimate(0.1, 0.4, 0.7)
STRAGGLER_MARGIN = 0.25  # one sample step represents all steps, although a straggler's delay varies between them

# Unnecessary work, measured on the development set's programs that do such work.
LEFT_OF_AN_ALLOCATION = Estimate(0.4, 0.0, 0.0)  # a profiler may slow these calls
LEFT_WITHOUT_TRACEBACKS = Estimate(0.8, 0.3, 0.2)  # of the host's time for an op, once anomaly detection is off
LEFT_WITHOUT_CHECKPOINTS = Estimate(1.0, 0.75, 0.5)  # of the host's time for an op, once its activations are kept
LEFT_OF_INPUT_CASTS = Estimate(1.0, 0.0, 0.0)
LEFT_BY_FLOAT32 = Estimate(0.7, 0.52, 0.35)
SEGMENTED_SUM_SOL = Estimate(
    0.08, 0.2, 0.6
)  # the share of the speed of light that an embedding's backward pass reaches
SEGMENTED_SUM_SETUP_US = 30
SMALL_KERNEL_OVERHEAD_US = Estimate(1.0, 4.0, 20.0)  # ramp-up and tail, which batching pays only once
REMOVAL_GAIN_FACTOR = (
    1.15  # removing work saved up to this multiple of its traced time, because the rest of the step got faster too
)
HOST_US_PER_GPU_OP = 15
