; The XLA FFI handler that runs every kernel, written against xla/ffi/api/c_api.h.
;
; The calling thread opens a job and is its worker 0. Helpers, which are tasks on XLA's thread pool,
; claim the other worker slots. The caller waits only for helpers that have joined, so a busy or
; missing pool cannot block it. A helper keeps polling after a job, because waking a thread takes as
; long as a small kernel.

%Environment = type [8 x i64]  ; Larger than any fenv_t.
%List = type { i64, ptr, i64, ptr, ptr }  ; XLA_FFI_Args and _Rets: 2 is the count, 4 the items
%Frame = type { i64, ptr, ptr, ptr, i32, %List, %List, { i64, ptr, i64, ptr, ptr, ptr } }

; Fields: the next kernel in the bucket, the key, the step function, the step count, the worker
; count, scratch bytes per worker, the bytes of the first result that should be on huge pages, and
; the number of active calls.
%Kernel = type { ptr, i64, ptr, i64, i64, i64, i64, i64 }

; Fields: the free worker slots, the active helpers, an in-use flag, the kernel, the buffers, the
; scratch, the step function, the caller's floating-point environment, and one cache line per worker
; that counts the claimed steps of its partition of the grid.
%Job = type { i64, i64, i64, ptr, ptr, ptr, [2 x ptr], [64 x [8 x i64]] }

@buckets = internal global [1024 x ptr] zeroinitializer
@jobs = internal global [8 x %Job] zeroinitializer, align 64
@helper_count = internal global i64 0, align 64
@not_loaded_message = internal constant [59 x i8] c"this program's jaxort kernel is not loaded in this process\00"

@default_environment = internal global %Environment zeroinitializer

declare i32 @fegetenv(ptr)
declare i32 @fesetenv(ptr)
declare i32 @sched_yield()
declare i32 @pthread_create(ptr, ptr, ptr, ptr)
declare i32 @pthread_detach(i64)
declare i32 @madvise(ptr, i64, i32)

define internal ptr @load_pointer(ptr %struct, i64 %index) alwaysinline {
  %address = getelementptr ptr, ptr %struct, i64 %index
  %value = load ptr, ptr %address
  ret ptr %value
}

define internal i64 @load_integer(ptr %struct, i64 %index) alwaysinline {
  %address = getelementptr i64, ptr %struct, i64 %index
  %value = load i64, ptr %address
  ret i64 %value
}

; Waits briefly, as iteration `count` of a polling loop. A yield lets other threads use the core, but
; takes as long as a small kernel, so only every 64th iteration yields.
define internal void @pause(i64 %count) {
entry:
  %phase = and i64 %count, 63
  %should_yield = icmp eq i64 %phase, 63
  br i1 %should_yield, label %yield, label %spin
yield:
  call i32 @sched_yield()
  ret void
spin:
  call void @SPIN_HINT()  ; The loader substitutes the architecture's intrinsic.
  ret void
}

; The kernel table. Writers are serialized by a lock in Python; readers are lock-free.

define internal ptr @get_bucket(i64 %key) alwaysinline {
  %index = and i64 %key, 1023
  %bucket = getelementptr ptr, ptr @buckets, i64 %index
  ret ptr %bucket
}

define void @insert_kernel(ptr %kernel, ptr %unused) {
  %key = call i64 @load_integer(ptr %kernel, i64 1)
  %bucket = call ptr @get_bucket(i64 %key)
  %next = load ptr, ptr %bucket
  store ptr %next, ptr %kernel
  store atomic ptr %kernel, ptr %bucket release, align 8
  ret void
}

define void @set_step_function(ptr %kernel, ptr %function) {
  %field = getelementptr %Kernel, ptr %kernel, i64 0, i32 2
  store atomic ptr %function, ptr %field seq_cst, align 8
  ret void
}

; Returns when no thread is executing `function` and none can enter it.
define void @clear_step_function(ptr %kernel, ptr %function) {
entry:
  %field = getelementptr %Kernel, ptr %kernel, i64 0, i32 2
  cmpxchg ptr %field, ptr %function, ptr null seq_cst seq_cst
  %active_calls_field = getelementptr %Kernel, ptr %kernel, i64 0, i32 7
  br label %wait
wait:
  call i32 @sched_yield()
  %active_calls = load atomic i64, ptr %active_calls_field seq_cst, align 8
  %is_idle = icmp eq i64 %active_calls, 0
  br i1 %is_idle, label %done, label %wait
done:
  ret void
}

define internal ptr @find_kernel(i64 %key) {
entry:
  %bucket = call ptr @get_bucket(i64 %key)
  br label %next_link
next_link:
  %link = phi ptr [%bucket, %entry], [%kernel, %compare]
  %kernel = load atomic ptr, ptr %link acquire, align 8
  %is_end = icmp eq ptr %kernel, null
  br i1 %is_end, label %done, label %compare
compare:
  %candidate = call i64 @load_integer(ptr %kernel, i64 1)
  %found = icmp eq i64 %candidate, %key
  br i1 %found, label %done, label %next_link
done:
  ret ptr %kernel
}

; Runs the steps of this worker's partition, then steals the remaining steps of the others. A worker
; gets the same partition of each kernel's grid, whose inputs are then often in its core's cache.
define internal void @run_steps(ptr %job, i64 %worker) {
entry:
  %kernel = call ptr @load_pointer(ptr %job, i64 3)
  %buffers = call ptr @load_pointer(ptr %job, i64 4)
  %all_scratch = call ptr @load_pointer(ptr %job, i64 5)
  %function = call ptr @load_pointer(ptr %job, i64 6)
  %step_count = call i64 @load_integer(ptr %kernel, i64 3)
  %worker_count = call i64 @load_integer(ptr %kernel, i64 4)
  %scratch_size = call i64 @load_integer(ptr %kernel, i64 5)
  %scratch_offset = mul i64 %worker, %scratch_size
  %scratch = getelementptr i8, ptr %all_scratch, i64 %scratch_offset
  br label %visit
visit:
  %partition = phi i64 [%worker, %entry], [%next_partition, %advance]
  %successor = add i64 %partition, 1
  %start = call i64 @get_partition_start(i64 %partition, i64 %step_count, i64 %worker_count)
  %stop = call i64 @get_partition_start(i64 %successor, i64 %step_count, i64 %worker_count)
  %counter = getelementptr %Job, ptr %job, i64 0, i32 7, i64 %partition
  br label %claim
claim:
  %claimed = atomicrmw add ptr %counter, i64 1 monotonic
  %step = add i64 %start, %claimed
  %exists = icmp ult i64 %step, %stop
  br i1 %exists, label %run, label %advance
run:
  %step32 = trunc i64 %step to i32
  call void %function(i32 %step32, ptr %buffers, ptr %scratch)
  br label %claim
advance:
  %next_partition = urem i64 %successor, %worker_count
  %has_wrapped = icmp eq i64 %next_partition, %worker
  br i1 %has_wrapped, label %done, label %visit
done:
  ret void
}

define internal i64 @get_partition_start(i64 %partition, i64 %step_count, i64 %worker_count) alwaysinline {
  %scaled = mul i64 %partition, %step_count
  %start = udiv i64 %scaled, %worker_count
  ret i64 %start
}

; Joins each open job, and exits after 8,192 idle scans of @jobs: a few hundred microseconds.
define internal void @run_helper(ptr %unused) {
entry:
  %saved_environment = alloca %Environment
  call i32 @fegetenv(ptr %saved_environment)
  br label %poll
poll:
  %idle_polls = phi i64 [0, %entry], [0, %leave], [%next_idle_polls, %skip], [%next_idle_polls, %yield]
  %slot = and i64 %idle_polls, 7
  %job = getelementptr %Job, ptr @jobs, i64 %slot
  %free_slots = load atomic i64, ptr %job monotonic, align 8
  %open = icmp sgt i64 %free_slots, 0
  br i1 %open, label %enter, label %skip
enter:
  %active_helpers_field = getelementptr i64, ptr %job, i64 1
  atomicrmw add ptr %active_helpers_field, i64 1 seq_cst
  %worker = atomicrmw sub ptr %job, i64 1 seq_cst
  %has_slot = icmp sgt i64 %worker, 0
  br i1 %has_slot, label %run_worker, label %leave
run_worker:
  ; The job may be from another client, which treats subnormal floats differently.
  %environment = call ptr @load_pointer(ptr %job, i64 7)
  call i32 @fesetenv(ptr %environment)
  call void @run_steps(ptr %job, i64 %worker)
  br label %leave
leave:
  atomicrmw sub ptr %active_helpers_field, i64 1 seq_cst
  br label %poll
skip:
  %next_idle_polls = add i64 %idle_polls, 1
  %is_scan_complete = icmp eq i64 %slot, 7
  br i1 %is_scan_complete, label %yield, label %poll
yield:
  %scan_count = lshr i64 %idle_polls, 3
  call void @pause(i64 %scan_count)
  %keeps_polling = icmp ult i64 %scan_count, 8192
  br i1 %keeps_polling, label %poll, label %exit
exit:
  call i32 @fesetenv(ptr %saved_environment)
  atomicrmw sub ptr @helper_count, i64 1 monotonic
  ret void
}

; Calls entry `index` of XLA_FFI_Api, and returns whether it succeeded.
define internal i1 @call_api(ptr %api, i64 %index, ptr %arguments) {
entry:
  %destroy_arguments = alloca { i64, ptr, ptr }
  %function = call ptr @load_pointer(ptr %api, i64 %index)
  %error = call ptr %function(ptr %arguments)
  %succeeded = icmp eq ptr %error, null
  br i1 %succeeded, label %done, label %discard
discard:
  %filled = insertvalue { i64, ptr, ptr } { i64 24, ptr null, ptr null }, ptr %error, 2
  store { i64, ptr, ptr } %filled, ptr %destroy_arguments
  %Error_Destroy = call ptr @load_pointer(ptr %api, i64 8)
  call void %Error_Destroy(ptr %destroy_arguments)
  br label %done
done:
  ret i1 %succeeded
}

; Schedules helpers until there are `worker_count` - 1. One pool thread is reserved for XLA.
define internal void @schedule_helpers(ptr %api, ptr %context, i64 %worker_count) {
entry:
  %threads = alloca i64
  %arguments = alloca [5 x ptr]
  store i64 0, ptr %threads
  %count = insertvalue [5 x ptr] [ptr inttoptr (i64 32 to ptr), ptr null, ptr null, ptr null, ptr null], ptr %context, 2
  %count_filled = insertvalue [5 x ptr] %count, ptr %threads, 3
  store [5 x ptr] %count_filled, ptr %arguments
  call i1 @call_api(ptr %api, i64 18, ptr %arguments)  ; ThreadPool_NumThreads
  %pool_size = load i64, ptr %threads
  %thread_count = call i64 @llvm.smin.i64(i64 %pool_size, i64 %worker_count)
  %required_helpers = sub i64 %thread_count, 1
  %task = insertvalue [5 x ptr] [ptr inttoptr (i64 40 to ptr), ptr null, ptr null, ptr @run_helper, ptr null], ptr %context, 2
  store [5 x ptr] %task, ptr %arguments
  br label %increment_count
increment_count:
  %scheduled_count = phi i64 [0, %entry], [%more, %schedule]
  %running_count = atomicrmw add ptr @helper_count, i64 1 monotonic
  %known_count = call i64 @llvm.smax.i64(i64 %running_count, i64 %scheduled_count)
  %needs_helper = icmp slt i64 %known_count, %required_helpers
  br i1 %needs_helper, label %schedule, label %decrement_count
schedule:
  %more = add i64 %scheduled_count, 1
  %scheduled = call i1 @call_api(ptr %api, i64 17, ptr %arguments)  ; ThreadPool_Schedule
  br i1 %scheduled, label %increment_count, label %decrement_count
decrement_count:
  atomicrmw sub ptr @helper_count, i64 1 monotonic
  ret void
}

; The same outside XLA, where each helper is a thread of its own.
define internal void @spawn_helpers(i64 %worker_count) {
entry:
  %thread = alloca i64
  %required_helpers = sub i64 %worker_count, 1
  br label %increment_count
increment_count:
  %spawned_count = phi i64 [0, %entry], [%more, %detach]
  %running_count = atomicrmw add ptr @helper_count, i64 1 monotonic
  %known_count = call i64 @llvm.smax.i64(i64 %running_count, i64 %spawned_count)
  %needs_helper = icmp slt i64 %known_count, %required_helpers
  br i1 %needs_helper, label %spawn, label %decrement_count
spawn:
  %error = call i32 @pthread_create(ptr %thread, ptr null, ptr @run_helper, ptr null)
  %is_spawned = icmp eq i32 %error, 0
  br i1 %is_spawned, label %detach, label %decrement_count
detach:
  %handle = load i64, ptr %thread
  call i32 @pthread_detach(i64 %handle)
  %more = add i64 %spawned_count, 1
  br label %increment_count
decrement_count:
  atomicrmw sub ptr @helper_count, i64 1 monotonic
  ret void
}

; Returns a free entry of @jobs, or else `private`, which the caller runs without helpers.
define internal ptr @acquire_job(i64 %worker_count, ptr %private) {
entry:
  %is_single_threaded = icmp eq i64 %worker_count, 1
  br i1 %is_single_threaded, label %done, label %try_acquire
try_acquire:
  %slot = phi i64 [0, %entry], [%next_slot, %next]
  %job = getelementptr %Job, ptr @jobs, i64 %slot
  %in_use_field = getelementptr i64, ptr %job, i64 2
  %was_in_use = atomicrmw xchg ptr %in_use_field, i64 1 acquire
  %free = icmp eq i64 %was_in_use, 0
  br i1 %free, label %done, label %next
next:
  %next_slot = add i64 %slot, 1
  %more = icmp ult i64 %next_slot, 8
  br i1 %more, label %try_acquire, label %done
done:
  %chosen = phi ptr [%private, %entry], [%job, %try_acquire], [%private, %next]
  ret ptr %chosen
}

define internal void @run_job(ptr %frame, ptr %kernel, ptr %buffers, ptr %scratch, ptr %function) {
entry:
  %private = alloca %Job, align 64
  %environment = alloca %Environment
  %worker_count = call i64 @load_integer(ptr %kernel, i64 4)
  %job = call ptr @acquire_job(i64 %worker_count, ptr %private)
  %fields = getelementptr ptr, ptr %job, i64 3
  %with_kernel = insertvalue [4 x ptr] poison, ptr %kernel, 0
  %with_buffers = insertvalue [4 x ptr] %with_kernel, ptr %buffers, 1
  %with_scratch = insertvalue [4 x ptr] %with_buffers, ptr %scratch, 2
  %with_function = insertvalue [4 x ptr] %with_scratch, ptr %function, 3
  store [4 x ptr] %with_function, ptr %fields
  br label %reset
reset:
  %partition = phi i64 [0, %entry], [%next_partition, %reset]
  %counter = getelementptr %Job, ptr %job, i64 0, i32 7, i64 %partition
  store atomic i64 0, ptr %counter monotonic, align 8
  %next_partition = add i64 %partition, 1
  %more = icmp ult i64 %next_partition, %worker_count
  br i1 %more, label %reset, label %choose
choose:
  %is_single_threaded = icmp eq ptr %job, %private
  br i1 %is_single_threaded, label %run_serially, label %open
run_serially:
  call void @run_steps(ptr %job, i64 0)
  ret void
open:
  call i32 @fegetenv(ptr %environment)
  %environment_field = getelementptr ptr, ptr %job, i64 7
  store ptr %environment, ptr %environment_field
  %free_slots = sub i64 %worker_count, 1
  store atomic i64 %free_slots, ptr %job seq_cst, align 8
  %is_outside_xla = icmp eq ptr %frame, null
  br i1 %is_outside_xla, label %spawn, label %schedule
spawn:
  call void @spawn_helpers(i64 %worker_count)
  br label %work
schedule:
  %api = call ptr @load_pointer(ptr %frame, i64 2)
  %context = call ptr @load_pointer(ptr %frame, i64 3)
  call void @schedule_helpers(ptr %api, ptr %context, i64 %worker_count)
  br label %work
work:
  call void @run_steps(ptr %job, i64 0)
  store atomic i64 0, ptr %job seq_cst, align 8
  %active_helpers_field = getelementptr i64, ptr %job, i64 1
  br label %wait
wait:
  %poll_count = phi i64 [0, %work], [%next_poll_count, %yield]
  %active_helpers = load atomic i64, ptr %active_helpers_field seq_cst, align 8
  %finished = icmp eq i64 %active_helpers, 0
  br i1 %finished, label %release, label %yield
yield:
  call void @pause(i64 %poll_count)
  %next_poll_count = add i64 %poll_count, 1
  br label %wait
release:
  %in_use_field = getelementptr i64, ptr %job, i64 2
  store atomic i64 0, ptr %in_use_field release, align 8
  ret void
}

; Runs a loaded kernel outside XLA. `addresses` holds that of the scratch, and then the buffers'.
define void @run_kernel(ptr %kernel, ptr %addresses) {
  %function = call ptr @load_pointer(ptr %kernel, i64 2)
  %scratch = load ptr, ptr %addresses
  %buffers = getelementptr ptr, ptr %addresses, i64 1
  call void @run_job(ptr null, ptr %kernel, ptr %buffers, ptr %scratch, ptr %function)
  ret void
}

; The child of a fork has none of its parent's helpers, and runs none of its jobs.
define void @reset_after_fork(ptr %unused, ptr %also_unused) {
  store i64 0, ptr @helper_count
  call void @llvm.memset.p0.i64(ptr @jobs, i8 0, i64 ptrtoint (ptr getelementptr (%Job, ptr null, i64 8) to i64), i1 false)
  ret void
}

; Writes the data addresses of a non-empty list of XLA_FFI_Buffers, and returns the last.
define internal ptr @collect_addresses(ptr %list, ptr %addresses) {
entry:
  %count = call i64 @load_integer(ptr %list, i64 2)
  %items = call ptr @load_pointer(ptr %list, i64 4)
  br label %copy
copy:
  %i = phi i64 [0, %entry], [%next, %copy]
  %buffer = call ptr @load_pointer(ptr %items, i64 %i)
  %data = call ptr @load_pointer(ptr %buffer, i64 3)
  %destination = getelementptr ptr, ptr %addresses, i64 %i
  store ptr %data, ptr %destination
  %next = add i64 %i, 1
  %more = icmp ult i64 %next, %count
  br i1 %more, label %copy, label %done
done:
  ret ptr %data
}

; XLA maps large buffers again for every run. Faulting them in as small pages takes longer than
; most kernels do.
define internal void @request_huge_pages(ptr %data, i64 %size) {
entry:
  %is_requested = icmp ne i64 %size, 0
  br i1 %is_requested, label %advise, label %done
advise:
  %first_page = call ptr @llvm.ptrmask(ptr %data, i64 -2097152)
  %span = add i64 %size, 4194304
  call i32 @madvise(ptr %first_page, i64 %span, i32 14)  ; Linux's MADV_HUGEPAGE
  br label %done
done:
  ret void
}

; Returns whether the call is XLA's request for metadata, and fills in the FFI version if it is.
define internal i1 @handle_metadata(ptr %frame) {
entry:
  %extension = call ptr @load_pointer(ptr %frame, i64 1)
  %extended = icmp ne ptr %extension, null
  br i1 %extended, label %inspect, label %not_metadata
inspect:
  %type_address = getelementptr i64, ptr %extension, i64 1
  %type = load i32, ptr %type_address
  %is_metadata = icmp eq i32 %type, 1  ; XLA_FFI_Extension_Metadata
  br i1 %is_metadata, label %write_version, label %not_metadata
write_version:
  %metadata = call ptr @load_pointer(ptr %extension, i64 3)
  %version = getelementptr i64, ptr %metadata, i64 3
  store <2 x i32> <i32 0, i32 3>, ptr %version, align 4
  ret i1 true
not_metadata:
  ret i1 false
}

define void @save_environment(ptr %unused, ptr %also_unused) {
  call i32 @fegetenv(ptr @default_environment)
  ret void
}

; A pool task. It waits until no task is pending, so that each thread runs exactly one.
define void @restore_thread_environment(ptr %pending_count, ptr %unused) {
entry:
  call i32 @fesetenv(ptr @default_environment)
  atomicrmw sub ptr %pending_count, i64 1 seq_cst
  br label %wait
wait:
  call i32 @sched_yield()
  %count = load atomic i64, ptr %pending_count seq_cst, align 8
  %is_pending = icmp sgt i64 %count, 0
  br i1 %is_pending, label %wait, label %done
done:
  ret void
}

define ptr @handle_restore_environment(ptr %frame) {
entry:
  %is_metadata = call i1 @handle_metadata(ptr %frame)
  br i1 %is_metadata, label %done, label %restore
restore:
  call i32 @fesetenv(ptr @default_environment)
  br label %done
done:
  ret ptr null
}

; The call's one attribute is the kernel's key, and its last result is the scratch memory.
define ptr @handle_kernel_call(ptr %frame) {
entry:
  %error_arguments = alloca { i64, ptr, ptr, i32 }
  %is_metadata = call i1 @handle_metadata(ptr %frame)
  br i1 %is_metadata, label %return_metadata, label %look_up
return_metadata:
  ret ptr null
look_up:
  %attributes_address = getelementptr %Frame, ptr %frame, i64 0, i32 7, i32 5
  %attributes = load ptr, ptr %attributes_address
  %scalar = call ptr @load_pointer(ptr %attributes, i64 0)
  %key_address = call ptr @load_pointer(ptr %scalar, i64 1)
  %key = load i64, ptr %key_address
  %kernel = call ptr @find_kernel(i64 %key)
  %unknown = icmp eq ptr %kernel, null
  br i1 %unknown, label %fail, label %enter
enter:
  %active_calls_field = getelementptr %Kernel, ptr %kernel, i64 0, i32 7
  atomicrmw add ptr %active_calls_field, i64 1 seq_cst
  %field = getelementptr %Kernel, ptr %kernel, i64 0, i32 2
  %function = load atomic ptr, ptr %field seq_cst, align 8
  %is_unloaded = icmp eq ptr %function, null
  br i1 %is_unloaded, label %cancel_call, label %execute
cancel_call:
  atomicrmw sub ptr %active_calls_field, i64 1 seq_cst
  br label %fail
fail:
  store { i64, ptr, ptr, i32 } { i64 28, ptr null, ptr @not_loaded_message, i32 5 }, ptr %error_arguments
  %api = call ptr @load_pointer(ptr %frame, i64 2)
  %Error_Create = call ptr @load_pointer(ptr %api, i64 6)
  %error = call ptr %Error_Create(ptr %error_arguments)
  ret ptr %error
execute:
  %operands = getelementptr %Frame, ptr %frame, i64 0, i32 5
  %results = getelementptr %Frame, ptr %frame, i64 0, i32 6
  %operand_count = call i64 @load_integer(ptr %operands, i64 2)
  %result_count = call i64 @load_integer(ptr %results, i64 2)
  %count = add i64 %operand_count, %result_count
  %buffers = alloca ptr, i64 %count
  %result_buffers = getelementptr ptr, ptr %buffers, i64 %operand_count
  call ptr @collect_addresses(ptr %operands, ptr %buffers)
  %scratch = call ptr @collect_addresses(ptr %results, ptr %result_buffers)
  %first_result = load ptr, ptr %result_buffers
  %huge_page_bytes = call i64 @load_integer(ptr %kernel, i64 6)
  call void @request_huge_pages(ptr %first_result, i64 %huge_page_bytes)
  call void @run_job(ptr %frame, ptr %kernel, ptr %buffers, ptr %scratch, ptr %function)
  atomicrmw sub ptr %active_calls_field, i64 1 seq_cst
  ret ptr null
}
