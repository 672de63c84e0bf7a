//! The threads and vector instructions that a kernel may use.

use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread;

/// Starting a thread costs about as much as reading one megabyte.
const BYTES_PER_THREAD: usize = 4 << 20;
/// More threads than this only queue for memory.
const MAX_THREADS: usize = 16;

/// The resources for one call. They never change its result.
#[derive(Clone, Copy, Debug)]
pub struct Machine {
    threads: usize,
    #[cfg_attr(not(target_arch = "x86_64"), allow(dead_code))]
    wide_vectors: bool,
}

impl Machine {
    /// The best choice on this computer for an input of `bytes`.
    pub fn for_input(bytes: usize) -> Self {
        let threads = match bytes / BYTES_PER_THREAD {
            0 | 1 => 1,
            wanted => wanted.min(cores()).min(MAX_THREADS),
        };
        Self::new(threads, true)
    }

    /// Without `wide_vectors`, only the instructions that every CPU of the target has are used.
    pub fn new(threads: usize, wide_vectors: bool) -> Self {
        Self {
            threads: threads.max(1),
            wide_vectors,
        }
    }

    pub(crate) fn threads(self) -> usize {
        self.threads
    }

    /// Runs the best compiled copy of `work`, which must be marked `#[inline(always)]`.
    #[inline(always)]
    pub(crate) fn vectorized<R>(self, work: impl FnOnce() -> R) -> R {
        #[cfg(target_arch = "x86_64")]
        if self.wide_vectors && is_x86_feature_detected!("avx2") {
            #[target_feature(enable = "avx2")]
            fn with_avx2<R>(work: impl FnOnce() -> R) -> R {
                work()
            }
            // SAFETY: the CPU has AVX2.
            return unsafe { with_avx2(work) };
        }
        work()
    }

    /// Runs `worker` on each thread, with an iterator that hands out every job once.
    ///
    /// The threads end with the call. A pool would be lost in a forked child.
    pub(crate) fn share<Job>(
        self,
        mut jobs: impl ExactSizeIterator<Item = Job> + Send,
        worker: impl Fn(&mut dyn Iterator<Item = Job>) + Sync,
    ) {
        let threads = self.threads.min(jobs.len());
        if threads <= 1 {
            return worker(&mut jobs);
        }
        let jobs = Mutex::new(jobs);
        let work = || worker(&mut std::iter::from_fn(|| jobs.lock().ok()?.next()));
        thread::scope(|scope| {
            for _ in 1..threads {
                // If the system has no thread to spare, the others take its jobs.
                let _ = thread::Builder::new().spawn_scoped(scope, work);
            }
            work();
        });
    }
}

/// Remembered because asking reads files, and without a lock, which a fork could leave held.
fn cores() -> usize {
    static CORES: AtomicUsize = AtomicUsize::new(0);
    if CORES.load(Relaxed) == 0 {
        CORES.store(
            thread::available_parallelism().map_or(1, usize::from),
            Relaxed,
        );
    }
    CORES.load(Relaxed)
}

#[inline(always)]
pub fn prefetch<T>(_address: *const T) {
    // SAFETY: a prefetch is only a hint, valid for any address.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(_address.cast());
    }
}
