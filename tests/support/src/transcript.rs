//! What a failure has to tell, kept for its own test when another test's thread does the work.

use std::backtrace::{Backtrace, BacktraceStatus};
use std::cell::RefCell;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Once;

thread_local! {
    /// `Some` during `record`.
    static TRANSCRIPT: RefCell<Option<String>> = const { RefCell::new(None) };
}

/// Prints it, unless this thread is recording.
pub(crate) fn add(text: &str) {
    TRANSCRIPT.with_borrow_mut(|transcript| match transcript {
        Some(transcript) => transcript.extend([text, "\n"]),
        None => eprintln!("{text}"),
    });
}

/// If `work` panics, the error says where and why, with all that was added meanwhile.
pub(crate) fn record<T>(work: impl FnOnce() -> T) -> Result<T, String> {
    static HOOK: Once = Once::new();
    HOOK.call_once(divert_panics);
    TRANSCRIPT.set(Some(String::new()));
    let result = panic::catch_unwind(AssertUnwindSafe(work));
    let transcript = TRANSCRIPT.take().unwrap_or_default();
    result.map_err(|_| transcript)
}

/// Only a hook learns a panic's location.
fn divert_panics() {
    let usual = panic::take_hook();
    panic::set_hook(Box::new(move |info| {
        if !TRANSCRIPT.try_with(|transcript| transcript.borrow().is_some()).unwrap_or(false) {
            return usual(info);
        }
        add(&info.to_string());
        let backtrace = Backtrace::capture();
        if backtrace.status() == BacktraceStatus::Captured {
            add(&backtrace.to_string());
        }
    }));
}
