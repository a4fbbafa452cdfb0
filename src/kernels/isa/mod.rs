//! The instruction sets, and how a kernel is compiled for each.

#[cfg(target_arch = "aarch64")]
mod arm;
mod lanes;
#[cfg(feature = "emulation")]
mod twins;
mod units;
#[cfg(target_arch = "x86_64")]
mod x86;

#[cfg(target_arch = "aarch64")]
use arm as native;
pub use lanes::{Floats, Ints, Lanes};
pub use units::{Kernel, Units, common_length};
#[cfg(target_arch = "x86_64")]
use x86 as native;

/// An instruction set that this CPU has.
#[derive(Clone, Copy)]
pub enum Isa {
    Native(native::Set),
    /// Plain code that does what NEON does.
    #[cfg(feature = "emulation")]
    Narrow,
    /// Plain code that does what AVX-512 does, with BF16 and VNNI.
    #[cfg(feature = "emulation")]
    Wide,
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
        native::Set::available().into_iter().map(Self::Native).collect()
    }

    pub fn name(self) -> &'static str {
        self.traits().name
    }

    /// Whether it multiplies BF16 numbers as they are.
    pub fn has_bf16(self) -> bool {
        self.traits().has_bf16
    }

    pub(crate) fn run(self, kernel: impl Kernel) {
        match self {
            Self::Native(set) => set.run(kernel),
            #[cfg(feature = "emulation")]
            Self::Narrow => kernel.run(twins::Narrow),
            #[cfg(feature = "emulation")]
            Self::Wide => kernel.run(twins::Wide),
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
