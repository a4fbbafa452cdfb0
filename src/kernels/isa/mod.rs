//! The instruction sets, and how a kernel is compiled for each.

#[cfg(target_arch = "x86_64")]
mod amx;
#[cfg(target_arch = "aarch64")]
mod arm;
mod lanes;
mod matrix_unit;
#[cfg(feature = "emulation")]
mod twins;
mod units;
#[cfg(target_arch = "x86_64")]
mod x86;

use std::any::type_name_of_val;

#[cfg(target_arch = "aarch64")]
use arm as native;
pub use lanes::{Floats, Ints, Lanes};
pub use matrix_unit::{MatrixKernel, MatrixUnit, SIDE};
pub use units::{Kernel, Units, common_length};
#[cfg(target_arch = "x86_64")]
use x86 as native;

/// An instruction set that this CPU has.
#[derive(Clone, Copy)]
pub enum Isa {
    Native(native::Set),
    /// AMX for products in BF16, and the set for all else.
    #[cfg(target_arch = "x86_64")]
    Amx(amx::Amx, native::Set),
    /// Plain code that does what NEON does.
    #[cfg(feature = "emulation")]
    Narrow,
    /// Plain code that does what AVX-512 does, with BF16 and VNNI.
    #[cfg(feature = "emulation")]
    Wide,
    /// The same, with plain code that does what AMX does.
    #[cfg(feature = "emulation")]
    Matrices,
}

/// The constants of its [`Units`].
#[derive(Default)]
pub(crate) struct Traits {
    pub name: &'static str,
    pub lanes: usize,
    pub byte_offset: u8,
    pub saturates: bool,
    pub has_bf16: bool,
}

impl Isa {
    /// The fastest first.
    pub fn available() -> Vec<Self> {
        let sets = native::Set::available();
        let mut all = Vec::new();
        #[cfg(target_arch = "x86_64")]
        if let Some(&set) = sets.first().filter(|&&set| Self::Native(set).has_bf16()) {
            all.extend(amx::Amx::available().map(|amx| Self::Amx(amx, set)));
        }
        all.extend(sets.into_iter().map(Self::Native));
        all
    }

    pub fn name(self) -> &'static str {
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Amx(..) => "AVX-512 and AMX",
            #[cfg(feature = "emulation")]
            Self::Matrices => "AMX's twin",
            _ => self.traits().name,
        }
    }

    /// Whether it multiplies BF16 numbers as they are.
    pub fn has_bf16(self) -> bool {
        self.traits().has_bf16
    }

    pub(crate) fn run(self, kernel: impl Kernel) {
        match self {
            Self::Native(set) => set.run(kernel),
            #[cfg(target_arch = "x86_64")]
            Self::Amx(_, set) => set.run(kernel),
            #[cfg(feature = "emulation")]
            Self::Narrow => kernel.run(twins::Narrow),
            #[cfg(feature = "emulation")]
            Self::Wide | Self::Matrices => kernel.run(twins::Wide),
        }
    }

    pub(crate) fn has_matrix_unit(self) -> bool {
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Amx(..) => true,
            #[cfg(feature = "emulation")]
            Self::Matrices => true,
            _ => false,
        }
    }

    pub(crate) fn run_on_matrices(self, kernel: impl MatrixKernel) {
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Amx(amx, _) => amx.run(kernel),
            #[cfg(feature = "emulation")]
            Self::Matrices => kernel.run(twins::Matrices::default()),
            _ => unreachable!("{} has no unit for {}", self.name(), type_name_of_val(&kernel)),
        }
    }

    /// For plain loops, which the compiler vectorises. `work` must be inlined.
    #[inline(always)]
    pub(crate) fn vectorise(self, work: impl FnOnce()) {
        struct Plain<F>(F);
        impl<F: FnOnce()> Kernel for Plain<F> {
            #[inline(always)]
            fn run<U: Units>(self, _: U) {
                self.0();
            }
        }
        self.run(Plain(work));
    }

    pub(crate) fn traits(self) -> Traits {
        struct Read<'a>(&'a mut Traits);
        impl Kernel for Read<'_> {
            const USES_UNITS: bool = true;

            fn run<U: Units>(self, _: U) {
                *self.0 = Traits {
                    name: U::NAME,
                    lanes: U::LANES,
                    byte_offset: U::BYTE_OFFSET,
                    saturates: U::SATURATES,
                    has_bf16: U::HAS_BF16,
                };
            }
        }
        let mut traits = Traits::default();
        self.run(Read(&mut traits));
        traits
    }
}

impl std::fmt::Debug for Isa {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str(self.name())
    }
}
