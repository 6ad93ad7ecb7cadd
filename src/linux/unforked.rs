//! Memory that no child gets a copy of. A clone pays for each page that it copies, and `execve` pays again to drop it.

use std::mem::MaybeUninit;
use std::ops::{Deref, DerefMut};

use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap_anonymous};

const SLOTS_PER_MAP: usize = 64;

/// The slots that are free. Their memory is used again, and never given back.
pub struct Pool<T: 'static>(Vec<&'static mut Option<T>>);

/// A box from a [`Pool`]. A child that reads it between clone and exec crashes.
pub struct Unforked<T: 'static>(&'static mut Option<T>);

impl<T> Pool<T> {
    pub fn new() -> Self {
        Self(Vec::new())
    }

    pub fn boxed(&mut self, value: T) -> Unforked<T> {
        if self.0.is_empty() {
            self.0.extend(map().into_iter().flatten().rev().map(|slot| slot.write(None)));
        }
        // Ordinary memory costs only speed.
        let slot = self.0.pop().unwrap_or_else(|| Box::leak(Box::default()));
        *slot = Some(value);
        Unforked(slot)
    }

    /// A box that is dropped instead leaks its slot, and its value with it.
    pub fn unbox(&mut self, Unforked(slot): Unforked<T>) -> T {
        let value = slot.take().expect(FULL);
        self.0.push(slot);
        value
    }
}

fn map<T>() -> Option<&'static mut [MaybeUninit<T>; SLOTS_PER_MAP]> {
    const { assert!(align_of::<T>() <= 4096) };
    let (bytes, access) = (size_of::<[T; SLOTS_PER_MAP]>(), ProtFlags::READ | ProtFlags::WRITE);
    // SAFETY: the mapping is new, large enough, aligned to a page, and never unmapped.
    unsafe {
        let start = mmap_anonymous(std::ptr::null_mut(), bytes, access, MapFlags::PRIVATE).ok()?;
        let _ = madvise(start, bytes, Advice::LinuxDontFork);
        Some(&mut *start.cast())
    }
}

const FULL: &str = "a slot is full while it has a box";

impl<T> Deref for Unforked<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.0.as_ref().expect(FULL)
    }
}

impl<T> DerefMut for Unforked<T> {
    fn deref_mut(&mut self) -> &mut T {
        self.0.as_mut().expect(FULL)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_stay_apart_across_maps_and_a_slot_is_used_again() {
        let mut pool = Pool::new();
        let mut boxes: Vec<_> = (0..3 * SLOTS_PER_MAP).map(|number| pool.boxed(number.to_string())).collect();
        let place = std::ptr::from_ref::<String>(&boxes[70]);
        assert_eq!(pool.unbox(boxes.remove(70)), "70");
        boxes.insert(70, pool.boxed("70".into()));
        assert_eq!(std::ptr::from_ref::<String>(&boxes[70]), place);
        assert!(boxes.iter().enumerate().all(|(number, text)| **text == number.to_string()));
    }
}
