//! Keys and values in blocks, laid out as the weights of attention's two products. Each head's part
//! of a block has its values token by token, and then its keys dimension by dimension.

use crate::{
    element::{Element, Float, with_element},
    shared::Shared,
};

pub const BLOCK_TOKENS: usize = 16;

/// One layer's.
pub struct Cache<'a> {
    pub(crate) float: Float,
    pub(crate) heads: usize,
    pub(crate) head_size: usize,
    /// With a row for each head of each block.
    bytes: Shared<'a, u8>,
}

impl<'a> Cache<'a> {
    pub fn new(float: Float, heads: usize, head_size: usize, bytes: &'a mut [u8]) -> Self {
        let width = with_element!(float, T => 2 * BLOCK_TOKENS * head_size * size_of::<T>());
        Self { float, heads, head_size, bytes: Shared::new(bytes, width) }
    }

    /// A slot is a block's number times [`BLOCK_TOKENS`], plus a place in that block. `of` gives the
    /// keys and values for an index into `slots`.
    ///
    /// # Safety
    /// Nothing else may be using the slots.
    pub unsafe fn store<'r>(&self, slots: &[usize], of: impl Fn(usize) -> [&'r [f32]; 2]) {
        let size = self.head_size;
        // Head by head, since neighbouring tokens' keys share their cache lines.
        for head in 0..self.heads {
            for (index, &slot) in slots.iter().enumerate() {
                let [keys, values] = of(index).map(|all| &all[head * size..][..size]);
                // SAFETY: the caller's promise.
                with_element!(self.float, T => unsafe { self.store_as::<T>(slot, head, keys, values) });
            }
        }
    }

    unsafe fn store_as<T: Element>(&self, slot: usize, head: usize, keys: &[f32], values: &[f32]) {
        let size = self.head_size;
        let token = slot % BLOCK_TOKENS;
        let start = self.part::<T>(slot / BLOCK_TOKENS, head).cast_mut();
        // SAFETY: they are within the part, and the caller has the slot alone.
        T::narrow(values, unsafe { std::slice::from_raw_parts_mut(start.add(token * size), size) });
        let mut place = BLOCK_TOKENS * size + token;
        for keys in keys.chunks(64) {
            let narrowed = &mut [T::zeroed(); 64][..keys.len()];
            T::narrow(keys, narrowed);
            for key in narrowed {
                // SAFETY: it is within the part, and the caller has the slot alone.
                unsafe { start.add(place).write(*key) };
                place += BLOCK_TOKENS;
            }
        }
    }

    /// Where a head's `2 * BLOCK_TOKENS * head_size` numbers start.
    #[inline(always)]
    pub(crate) fn part<T>(&self, block: usize, head: usize) -> *const T {
        self.bytes.row(block * self.heads + head).cast()
    }
}
