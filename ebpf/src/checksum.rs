//! Ones' complement sums, kept in 64 bits until they are folded.

#[inline(always)]
pub fn halves(word: u64) -> u64 {
    (word >> 32) + (word & 0xffff_ffff)
}

/// What replacing `old` with `new` adds to a sum. It fits 16 bits.
#[inline(always)]
pub fn difference<const N: usize>(old: &[u64; N], new: &[u64; N]) -> u32 {
    fold(old.iter().zip(new).map(|(old, new)| halves(!old) + halves(*new)).sum()).into()
}

/// Reduces a sum of under 48 bits.
#[inline(always)]
pub fn fold(sum: u64) -> u16 {
    let sum = (sum & 0xffff) + (sum >> 16 & 0xffff) + (sum >> 32);
    let sum = (sum & 0xffff) + (sum >> 16);
    (sum + (sum >> 16)) as u16
}
