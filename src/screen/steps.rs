//! Long work in steps, between which the keeper can serve other runs.
//!
//! Such work is an `async` function that calls [`pause`] now and then. It waits for nothing, so it needs no runtime.

use std::pin::{Pin, pin};
use std::task::{Context, Poll, Waker};

/// Ends a step.
pub async fn pause() {
    let mut paused = false;
    std::future::poll_fn(|_| if std::mem::replace(&mut paused, true) { Poll::Ready(()) } else { Poll::Pending }).await;
}

/// Takes one step, and gives the result if that was the last.
pub fn step<T>(work: Pin<&mut (impl Future<Output = T> + ?Sized)>) -> Option<T> {
    match work.poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(result) => Some(result),
        Poll::Pending => None,
    }
}

/// Takes all the steps at once.
pub fn finish<T>(work: impl Future<Output = T>) -> T {
    let mut work = pin!(work);
    loop {
        if let Some(result) = step(work.as_mut()) {
            return result;
        }
    }
}
