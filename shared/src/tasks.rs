//! What becomes of a task that panics: it is logged and counted, and its owner decides the rest.

use std::panic::AssertUnwindSafe;
use std::path::PathBuf;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use futures_util::FutureExt;

/// Keeps a task that panics at once from spinning.
const RESTART_PAUSE: Duration = Duration::from_millis(100);

/// `EX_SOFTWARE`.
const EXIT_CODE: i32 = 70;

static PANICS: AtomicU64 = AtomicU64::new(0);

/// From here on every panic is counted and logged, also in tasks that libraries spawn.
pub fn report_panics() {
    std::panic::set_hook(Box::new(|panic| {
        PANICS.fetch_add(1, Ordering::Relaxed);
        // A formatted message can quote a user's data.
        let message = panic.payload().downcast_ref::<&str>();
        let location = panic.location().map(ToString::to_string);
        tracing::error!(location, cause = message, "a task has panicked; please report this");
    }));
}

pub fn panics() -> u64 {
    PANICS.load(Ordering::Relaxed)
}

/// `None` if `work` panics.
pub async fn guard<T>(work: impl Future<Output = T>) -> Option<T> {
    AssertUnwindSafe(work).catch_unwind().await.ok()
}

/// Starts the work again after each panic, until it ends by itself.
pub async fn supervise<F: Future>(mut start: impl FnMut() -> F) -> F::Output {
    loop {
        if let Some(outcome) = guard(start()).await {
            return outcome;
        }
        tokio::time::sleep(RESTART_PAUSE).await;
    }
}

/// For work that cannot be started again, and without which the process would only look alive.
pub async fn exit_on_panic<T>(work: impl Future<Output = T>) -> T {
    guard(work).await.unwrap_or_else(|| std::process::exit(EXIT_CODE))
}

/// In a debug build, panics once if the directory `BELFRY_FAILPOINTS` has a file of this name.
pub fn failpoint(name: &str) {
    static DIRECTORY: LazyLock<Option<PathBuf>> =
        LazyLock::new(|| std::env::var_os("BELFRY_FAILPOINTS").map(PathBuf::from));
    if cfg!(debug_assertions)
        && let Some(directory) = &*DIRECTORY
        && std::fs::remove_file(directory.join(name)).is_ok()
    {
        panic!("a test has asked for this");
    }
}
