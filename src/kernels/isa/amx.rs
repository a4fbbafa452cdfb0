//! Intel's AMX, in assembly, since Rust's intrinsics for it are not stable.

use std::arch::{asm, x86_64::__cpuid_count};

use super::matrix_unit::{MatrixKernel, MatrixUnit, SIDE};

const ROW_BYTES: usize = 4 * SIDE;
/// AMX-BF16 and AMX-TILE, in EDX of CPUID's leaf 7.
const FEATURES: u32 = 1 << 22 | 1 << 24;
const ARCH_REQ_XCOMP_PERM: libc::c_ulong = 0x1023;
const XFEATURE_XTILEDATA: libc::c_ulong = 18;

/// Only [`Amx::available`] makes one, which is what makes the instructions in this file safe.
#[derive(Clone, Copy)]
pub struct Amx(());

/// What `ldtilecfg` reads.
#[derive(Default)]
#[repr(C, align(64))]
struct Config {
    palette: u8,
    reserved: [u8; 15],
    row_bytes: [u16; 16],
    rows: [u8; 16],
}

const _: () = assert!(size_of::<Config>() == 64);

/// This thread's registers, while a kernel has them.
struct Registers(Config);

impl Amx {
    /// Linux must also agree to save the registers of this process.
    pub fn available() -> Option<Self> {
        let has_unit = __cpuid_count(7, 0).edx & FEATURES == FEATURES;
        // SAFETY: it takes no pointer.
        let ask = || unsafe {
            libc::syscall(libc::SYS_arch_prctl, ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA)
        };
        (has_unit && ask() == 0).then_some(Self(()))
    }

    pub(super) fn run(self, kernel: impl MatrixKernel) {
        kernel.run(Registers(Config::default()));
    }
}

/// An instruction on the unit's registers, which the compiler never uses.
macro_rules! instruction {
    ($($parts:tt)*) => {
        // SAFETY: the CPU has it, and each caller has checked the memory that it reaches.
        unsafe { asm!($($parts)*, options(nostack, preserves_flags)) }
    };
}

impl MatrixUnit for Registers {
    #[inline(always)]
    fn configure(&mut self, rows: [u8; 8]) {
        self.0.palette = 1;
        self.0.row_bytes[..8].fill(ROW_BYTES as u16);
        self.0.rows[..8].copy_from_slice(&rows);
        instruction!("ldtilecfg [{}]", in(reg) &self.0);
    }

    #[inline(always)]
    fn zero<const REGISTER: usize>(&mut self) {
        instruction!("tilezero tmm{}", const REGISTER);
    }

    #[inline(always)]
    fn load<const REGISTER: usize>(&mut self, words: &[i32], stride: usize) {
        assert!(usize::from(self.0.rows[REGISTER]) * stride + SIDE <= words.len() + stride);
        let start = words.as_ptr();
        instruction!("tileloadd tmm{}, [{} + {}*1]", const REGISTER, in(reg) start, in(reg) 4 * stride);
    }

    #[inline(always)]
    fn multiply<const SUMS: usize, const A: usize, const B: usize>(&mut self) {
        instruction!("tdpbf16ps tmm{}, tmm{}, tmm{}", const SUMS, const A, const B);
    }

    #[inline(always)]
    fn store<const REGISTER: usize>(&mut self, rows: &mut [[f32; SIDE]; SIDE]) {
        let start = rows.as_mut_ptr();
        instruction!("tilestored [{} + {}*1], tmm{}", in(reg) start, in(reg) ROW_BYTES, const REGISTER);
    }
}

/// Otherwise every switch of threads would save 8 KB of registers.
impl Drop for Registers {
    fn drop(&mut self) {
        instruction!("tilerelease");
    }
}
