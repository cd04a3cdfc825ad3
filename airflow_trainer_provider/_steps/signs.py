"""How the tools spell their faults. These are looked for only in lines that are errors, never in other output."""

REPEATED_LINES = 15  # Of a program that failed, in the error of the step that ran it.

HARDWARE = (
    r"(?:CUDA|cuda|Cuda|HIP|Hip) (?:\w+ )?(?:error|failure|Error)\b.{0,60}(?:uncorrectable (?:ECC|NVLink)"
    r"|system not yet initialized)",
    r"CUDA_ERROR_(?:ECC|NVLINK)_UNCORRECTABLE|(?:cuda|hip)Error(?:ECC(?:Unc|NotC)|NvlinkUnc)orrectable",
    r"Error: (?:uncorrectable ECC error encountered|uncorrectable NVLink error detected)",
    r"cudaGetDeviceCount.{0,200}Error (?:802|214|220):",
    r"GPU has fallen off the bus|GPU is lost\b|NVML_?Error_?(?:GpuIsLost|ResetRequired)|GPU requires reset",
    r"Unable to determine the device handle for GPU",
    # Memory, NVLink, the bus and the GSP. Xids 13, 31, 43 and 45 come from programs, and 63 and 92 are corrected.
    r"\bXid(?: \(PCI:[\w:.]+\))?:? (?:48|62|64|74|79|94|95|119|120|140|143)\b",
    r"HW Exception by GPU node.{0,80}reason ?: ?ECC|HSA_STATUS_ERROR_MEMORY_ECC",
    r"amdgpu.{0,80}uncorrectable hardware error",
    # Ascend's runtime, and torch_npu's names for its codes.
    r"(?:HBM MULTI BIT ECC|UCE) ERROR|(?i:hbm multi-?bit ecc error)|(?:error code is|retCode=) ?5070(?:10|53|54)\b",
)

# A device gives this too when the process on a neighbouring one has died.
NEIGHBOUR = (r"Invalid access of peer GPU memory over nvlink or a hardware error|HCCS LINK ERROR",)

GPU_MEMORY = (
    r"(?:CUDA|HIP|NPU|XPU|MPS backend|(?:CUDA|HIP) error:|\[CUDA\]:) out of memory",
    r"torch\.(?:cuda\.)?OutOfMemoryError|^OutOfMemoryError: .{0,20}(?:CUDA|GPU)",
    r"(?:CUBLAS|CUDNN|CUSPARSE|HIPBLAS)_STATUS_ALLOC_FAILED|CUDA_ERROR_OUT_OF_MEMORY",
    r"(?:Cuda|HIP) failure (?:2 )?'out of memory'|Failed to CUDA (?:calloc|malloc)|cudaErrorMemoryAllocation",
    r"hipErrorOutOfMemory|HSA_STATUS_ERROR_OUT_OF_RESOURCES|\bEL0004\b|error code is 207001",
    r"RESOURCE_EXHAUSTED: (?:Out of memory|.{0,80}allocat)|OOM when allocating tensor",
)

HOST_MEMORY = (
    r"^(?:[\w.]*\._Array)?MemoryError\b|ArrowMemoryError|std::bad_alloc|Cannot allocate memory",
    r"DefaultCPUAllocator: (?:can't allocate|not enough) memory",
    r"is killed by signal: Killed|(?:terminated with signal|died with <Signals\.) ?SIGKILL",
    r"ran out of memory \(RAM|OOMKilled",
    r"node running low on memory|Memory cgroup out of memory|Out of memory: Killed process|oom[-_]kill event",
    r"^Killed$|: (?:line )?\d+: +(?:\d+ )?Killed\b",
)

SHARED_MEMORY = (
    r"insufficient shared memory|out of shared memory|is killed by signal: Bus error",
    r"unable to (?:write to file|allocate shared memory) ?(?:</torch_|\(shm\))",
    r"/dev/shm.{0,200}No space left|No space left.{0,200}/dev/shm",
    r"(?:creating|failed to extend) (?:shared memory segment )?/dev/shm",
)

DISK_FULL = (
    r"No space left on device|Disk quota exceeded|Not enough (?:free )?disk space|\bStorageFull\b",
    r"^(?:The PVC|A disk) is full",
    r"PytorchStreamWriter failed writing file|inline_container\.cc:\d+\] \. unexpected pos \d+ vs",
)

IMAGE = (
    r"no kernel image is available|CUDA_ERROR_NO_BINARY_FOR_GPU|hipErrorNoBinaryForGpu|invalid device function",
    r"CUDA driver version is insufficient|NVIDIA driver on your system is too old|Found no NVIDIA driver",
    r"PTX was compiled with an unsupported toolchain|forward compatibility was attempted",
    r"unsupported display driver / cuda driver combination|CUDAMismatchException|cuDNN version incompatibility",
    r"^AssertionError: Torch not compiled with \w+ enabled|doesn't have NCCL built in",
    r"cannot open shared object file|undefined symbol: |version `(?:GLIBC|GLIBCXX|CXXABI)_[\d.]+' not found",
    r"[Ee]xec format error|^Illegal instruction|Fatal Python error: Illegal instruction",
    r"^ValueError: numpy\.dtype size changed|operator torchvision::nms does not exist",
)

MISSING = (
    r"^(?:ModuleNotFoundError|ImportError)\b|PackageNotFoundError|python[\d.]*: No module named ",
    r": command not found$|^(?:/bin/)?sh: \d+: .{1,200}: not found$|executable file not found",
    r"needs the (?:Python package|program) ",
)

ACCESS = (
    r"GatedRepoError|RepositoryNotFoundError|trying to access a gated repo|Cannot access gated repo",
    r"is not a local folder and is not a valid model identifier|LocalTokenNotFoundError|Invalid user token",
    r"\b40[13] (?:Client Error|Forbidden|Unauthorized)|HTTP Error 40[13]\b|error occurred \(40[13]\)",
    r"AccessDenied|InvalidAccessKeyId|SignatureDoesNotMatch|ExpiredToken|NoCredentialsError",
    r"Unable to locate credentials|DefaultCredentialsError|exceptions\.Forbidden|AuthenticationError",
    r"Authentication failed for|could not read Username|is a gated dataset|[Aa][Pp][Ii][ _]key not configured",
    r"Access to \S+ was denied|The TLS certificate of \S+ is not trusted",
    r"^PermissionError|Permission denied|Read-only file system",
)

# A server that was never reached is most often out of the pod's reach for good, so a restart cannot help.
UNREACHABLE = (
    r"NameResolutionError|Failed to resolve '|Could not resolve host|Failed to establish a new connection",
    r"^socket\.gaierror|urlopen error|ConnectTimeout|httpx\.ConnectError|EndpointConnectionError|ProxyError",
    r"couldn't connect to '?http|Couldn't reach '|Cannot connect to host|OfflineModeIsEnabled",
    r"CERTIFICATE_VERIFY_FAILED|Cannot reach the Hub|Could not connect to the endpoint URL",
)

BROKEN_DOWNLOAD = (
    r"IncompleteRead|ChunkedEncodingError|RemoteDisconnected|RemoteProtocolError|ClientPayloadError",
    r"ReadTimeout|Read timed out|Connection (?:broken|aborted\.)|ResponseStreamingError|httpx\.ReadError",
    r"\b(?:50[0234] Server Error|429 Client Error)|HTTP Error (?:429|50[0234])\b|\(SlowDown\)",
    r"(?:Server|Client) error '(?:429|50[0234]) |^The Hub failed for ",
)

BUG = (
    r"device-side assert triggered|Duplicate GPU detected|ncclInvalid(?:Usage|Argument)|invalid device ordinal",
    r"NCCL error.{0,200}invalid (?:usage|argument)|Detected mismatch between collectives",
    r"[Aa]ddress already in use|EADDRINUSE|op\.preamble\.length <= op\.nbytes",
    r"Bootstrap : no socket interface found|Unable to find (?:address|interface) for",
)

# Most often the program's, but a failing device gives them too.
CRASH = (
    r"illegal memory access|unspecified launch failure|misaligned address|CUDA error: (?:an illegal|unknown)",
    r"unhandled cuda error|ncclUnhandledCudaError|ncclInternalError|NCCL error.{0,200}internal error",
    r"(?:CUBLAS|CUDNN)_STATUS_|busy or unavailable",
    r"Memory access fault by GPU|HW Exception by GPU|Segmentation fault|\bEZ9999\b|SUSPECT (?:MEM|REMOTE) ERROR",
    r"DataLoader worker \(pid.{0,100}exited unexpectedly|Pin memory thread exited unexpectedly",
)

COLLECTIVE_TIMEOUT = (
    r"Watchdog caught collective operation timeout|ProcessGroupNCCL's watchdog got stuck",
    r"Heartbeat monitor timed out|Timed out waiting \d+ms for (?:send|recv) operation",
    r"failed to pass monitoredBarrier|Timed out initializing process group in store based barrier",
    r"\bEI0002\b|wait execution of the Notify register times out|HCCL watchdog.{0,200}timeout",
    r"hccl fftsplus task timeout",
    r"DEADLINE_EXCEEDED: Barrier timed out",
)

NETWORK = (
    r"NET/(?:IB|OFI) ?: (?:Got completion (?:from|with)|Request \S+ completed with error)",
    r"IBV_WC_RETRY_EXC_ERR|ibv_modify_qp failed with.{0,40}(?:timed out|unreachable|No such device)",
    r"socket(?:Start|Poll)Connect: |(?:Net|NET/Socket) ?: Connect to .{1,80} failed",
    r"client socket has (?:timed out|failed to connect to any)|nodes did not all meet",
    r"Timed out after \d+ seconds waiting for clients|DistStoreError|RendezvousTimeoutError|Socket Timeout",
    r"connectFullMesh failed|gloo.{0,200}(?:Connect timeout|timed out connecting|No route to host)",
    r"\bEI00(?:06|13)\b|Getting socket times out|HCCL OP RETRY FAILED|hcclCommInitRootInfo.{0,200}error code is 9\b",
    r"Network is unreachable|No route to host|\[Errno 110\] Connection timed out",
)

# What a rank sees when another one has died, of whatever cause.
PEER_GONE = (
    r"Connection (?:reset|closed) by (?:remote )?peer|Connection was likely closed|remote process exited",
    r"ncclRemoteError|NCCL (?:operations have failed or timed out|communicator was aborted)",
    r"gloo.{0,200}(?:Broken pipe|Socket closed|Read error|Connection refused)|pair closed|Application timeout caused",
    r"DistNetworkError|RendezvousConnectionError|connection to the C10d store has failed",
    r"Dist\w*Error.{0,400}Broken pipe|^RuntimeError: Broken pipe|retrieving ncclUniqueId",
    r"(?:Received|Observed) (?:a |flight recorder )?dump signal|Rank \d+ successfully reached monitoredBarrier",
)

NCCL = (r"NCCL [Ee]rror.{0,200}unhandled system error|ncclSystemError",)

# Ascend's runtime says what happened in the lines after these.
NPU = (r"(?:NPU|OPS|HCCL) function error|ACL stream synchronize failed|The Inner error is reported as above",)

# A launcher's way of saying that something under it failed.
SUMMARY = (
    r"ChildFailedError|CalledProcessError|Process(?:Raised|Exited)Exception|RayTaskError|CheckpointException",
    r"Its (?:log tells|last lines tell) why|Caught \w+ in (?:DataLoader worker|pin memory thread|replica)",
    r"^BrokenPipeError|^EOFError$|^_?queue\.Empty|ERR99999|the step's log has the traceback",
)

# In a task's log. It says that the job ended, which may have been for no fault at all.
TASK = (r"^[\w.]*(?:JobFailedError|AirflowException|AirflowTaskTimeout)\b",)

STOPPED = (
    r"SignalException|^KeyboardInterrupt|^SystemExit|\bTerminated\.?$|stopped by SIGTERM|asked for a restart",
)
