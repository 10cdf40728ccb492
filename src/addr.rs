//! The two kinds of guest address.

use std::fmt;

pub(crate) const PAGE_SIZE: u64 = 4096;

macro_rules! address {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, bincode::Encode, bincode::Decode)]
        pub struct $name(pub u64);

        impl $name {
            pub(crate) fn page_offset(self) -> u64 {
                self.0 % PAGE_SIZE
            }

            /// The address `distance` bytes lower, wrapping around.
            pub(crate) fn back(self, distance: u64) -> Self {
                Self(self.0.wrapping_sub(distance))
            }

            pub(crate) fn page(self) -> Self {
                Self(self.0 - self.page_offset())
            }
        }

        /// Wraps around, as the CPU's address arithmetic does.
        impl std::ops::Add<u64> for $name {
            type Output = Self;
            fn add(self, offset: u64) -> Self {
                Self(self.0.wrapping_add(offset))
            }
        }

        /// The distance in bytes, wrapping around.
        impl std::ops::Sub for $name {
            type Output = u64;
            fn sub(self, base: Self) -> u64 {
                self.0.wrapping_sub(base.0)
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(&format!("{:#x}", self.0))
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::Display::fmt(self, f)
            }
        }
    };
}

address! {
    /// A guest-virtual (linear) address: what the guest's page tables translate.
    VirtAddr
}
address! {
    /// A guest-physical address.
    PhysAddr
}
