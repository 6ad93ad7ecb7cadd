//! One inotify instance for all the files that are followed.

use std::collections::HashMap;
use std::io::{self, ErrorKind};
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use inotify::{EventMask, Inotify, WatchDescriptor, WatchMask, Watches};
use tokio::io::Interest;
use tokio::sync::watch;

use crate::linux::reactor;

/// The same for files and directories, since two paths to one of them share one watch.
const EVENTS: WatchMask = WatchMask::MODIFY
    .union(WatchMask::CREATE)
    .union(WatchMask::MOVED_TO)
    .union(WatchMask::MOVE_SELF)
    .union(WatchMask::DELETE_SELF);

pub struct Changes {
    watches: Watches,
    /// Each says whether its file has left its path.
    senders: Mutex<HashMap<WatchDescriptor, watch::Sender<bool>>>,
}

/// A watch on a file or, while that is missing, on the nearest directory above it. Dropping it ends the watch.
pub struct Watched {
    changes: Arc<Changes>,
    descriptor: WatchDescriptor,
    receiver: watch::Receiver<bool>,
    is_above: bool,
}

impl Changes {
    pub fn start() -> io::Result<Arc<Self>> {
        let mut inotify = Inotify::init()?;
        let ready = reactor::register(&inotify, Interest::READABLE)?;
        let changes = Arc::new(Self { watches: inotify.watches(), senders: Mutex::default() });
        let shared = changes.clone();
        tokio::spawn(async move {
            let mut buffer = [0; 4096];
            while let Ok(mut guard) = ready.readable().await {
                match inotify.read_events(&mut buffer) {
                    Ok(events) => events.for_each(|event| shared.tell(&event.wd, event.mask)),
                    Err(_) => guard.clear_ready(),
                }
                tokio::task::yield_now().await;
            }
        });
        Ok(changes)
    }

    fn senders(&self) -> MutexGuard<'_, HashMap<WatchDescriptor, watch::Sender<bool>>> {
        self.senders.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn tell(&self, descriptor: &WatchDescriptor, mask: EventMask) {
        let mut senders = self.senders();
        if mask.contains(EventMask::Q_OVERFLOW) {
            senders.values().for_each(|sender| sender.send_modify(|_| {}));
        } else if mask.intersects(EventMask::MOVE_SELF | EventMask::IGNORED) {
            senders.remove(descriptor).inspect(|sender| _ = sender.send_replace(true));
            let _ = self.watches.clone().remove(descriptor.clone());
        } else if let Some(sender) = senders.get(descriptor) {
            sender.send_modify(|_| {});
        }
    }

    /// This looks the path up, and so may block.
    pub fn watch(self: Arc<Self>, path: &Path) -> io::Result<Watched> {
        let mut missing = None;
        for nearest in path.ancestors() {
            let descriptor = match self.watches.clone().add(nearest, EVENTS) {
                Err(error) if error.kind() == ErrorKind::NotFound => {
                    missing = Some(nearest);
                    continue;
                }
                added => added?,
            };
            let mut receiver = self.senders().entry(descriptor.clone()).or_default().subscribe();
            // What was missing may have been made before the directory above it was watched.
            if missing.is_some_and(Path::exists) {
                receiver.mark_changed();
            }
            return Ok(Watched { changes: self, descriptor, receiver, is_above: missing.is_some() });
        }
        Err(ErrorKind::NotFound.into())
    }
}

impl Watched {
    /// Whether the path has to be looked up again after a change.
    pub fn is_stale(&self) -> bool {
        self.is_above || *self.receiver.borrow()
    }

    /// Completes at the next change, of which a file that has left its path has no more.
    pub async fn changed(watched: Option<&mut Self>) {
        if let Some(watched) = watched
            && watched.receiver.changed().await.is_ok()
        {
            return;
        }
        std::future::pending().await
    }
}

impl Drop for Watched {
    fn drop(&mut self) {
        let mut senders = self.changes.senders();
        if senders.get(&self.descriptor).is_some_and(|sender| sender.receiver_count() == 1) {
            senders.remove(&self.descriptor);
            let _ = self.changes.watches.clone().remove(self.descriptor.clone());
        }
    }
}
