//! What the guest learns from `cpuid`: the host's features, on packages of single-threaded cores.

use iced_x86::Code;
use kvm_bindings::{CpuId, KVM_CPUID_FLAG_SIGNIFCANT_INDEX, KVM_MAX_CPUID_ENTRIES, kvm_cpuid_entry2};
use kvm_ioctls::{Cap, VcpuFd};

use super::kvm;
use crate::error::{Context, Result};

const TOPOLOGY_LEAVES: [u32; 2] = [0xb, 0x1f];

/// Features that no guest is told of: a leaf, its index, and the bits of eax, ecx and edx.
const HIDDEN: [(u32, u32, [u32; 3]); 5] = [
    // AMX's state. Linux 5.17 to 6.3 offers half of it to a process that has not asked for it, and `xsetbv` faults on
    // that. Asking would make the state too large for KVM_GET_XSAVE.
    (0xd, 0, [3 << 17, 0, 0]),
    // AMX's instructions.
    (7, 0, [0, 0, 1 << 22 | 1 << 24 | 1 << 25]),
    (7, 1, [1 << 21, 0, 1 << 8]),
    // CET's shadow stacks and branch tracking, and their state. With either on, no instruction can be emulated.
    (7, 0, [0, 1 << 7, 1 << 20]),
    (0xd, 1, [0, 3 << 11, 0]),
];

/// The quickest instruction with which a guest can read TSC_AUX.
pub(crate) fn vcpu_id_reader() -> Option<Code> {
    let features = Features::of_host().ok()?;
    let (has_rdpid, has_rdtscp) = (features.leaf(7).ecx >> 22 & 1 == 1, features.leaf(0x8000_0001).edx >> 27 & 1 == 1);
    has_rdpid.then_some(Code::Rdpid_r64).or(has_rdtscp.then_some(Code::Rdtscp))
}

pub(super) struct Features {
    leaves: Vec<kvm_cpuid_entry2>,
    has_deadline_timer: bool,
}

impl Features {
    pub fn of_host() -> Result<Self> {
        let kvm = kvm::open()?;
        let supported = kvm.get_supported_cpuid(KVM_MAX_CPUID_ENTRIES).context("KVM_GET_SUPPORTED_CPUID failed")?;
        Ok(Self::new(supported.as_slice().into(), kvm.check_extension(Cap::TscDeadlineTimer)))
    }

    fn new(leaves: Vec<kvm_cpuid_entry2>, has_deadline_timer: bool) -> Self {
        let mut features = Self { leaves, has_deadline_timer };
        HIDDEN.into_iter().for_each(|(function, index, bits)| features.hide(function, index, bits));
        features
    }

    fn hide(&mut self, function: u32, index: u32, [eax, ecx, edx]: [u32; 3]) {
        for leaf in self.leaves.iter_mut().filter(|leaf| (leaf.function, leaf.index) == (function, index)) {
            (leaf.eax, leaf.ecx, leaf.edx) = (leaf.eax & !eax, leaf.ecx & !ecx, leaf.edx & !edx);
        }
    }

    fn leaf(&self, function: u32) -> kvm_cpuid_entry2 {
        self.leaves.iter().find(|leaf| leaf.function == function && leaf.index == 0).copied().unwrap_or_default()
    }

    pub fn has_xsave(&self) -> bool {
        self.leaf(1).ecx >> 26 & 1 == 1
    }

    /// The XCR0 that turns on as much of x87, SSE, AVX and AVX-512 as there is.
    pub fn vector_state(&self) -> u64 {
        u64::from(self.leaf(0xd).eax) & 0xe7
    }

    /// Once a guest turns them on, no instruction that touches user memory can be emulated.
    pub fn hide_protection_keys(&mut self) {
        const PKU: u32 = 1 << 3;
        self.hide(7, 0, [0, PKU, 0]);
    }

    /// `count` is the number of cores in a package.
    pub fn apply(&self, fd: &VcpuFd, index: u32, count: u32) -> Result<()> {
        const HYPERVISOR: u32 = 1 << 31;
        const MANY_CORES: u32 = 1 << 28;
        let id_bits = count.next_power_of_two().ilog2();
        let mut leaves = self.leaves.clone();
        leaves.retain(|leaf| !TOPOLOGY_LEAVES.contains(&leaf.function));
        for leaf in &mut leaves {
            match leaf.function {
                1 => {
                    leaf.ebx = leaf.ebx & 0xffff | 1 << id_bits << 16 | index << 24;
                    leaf.ecx |= HYPERVISOR | u32::from(self.has_deadline_timer) << 24;
                    // With this set for a lone core, SeaBIOS leaves every other CPU out of its MP table.
                    leaf.edx = leaf.edx & !MANY_CORES | if count > 1 { MANY_CORES } else { 0 };
                }
                4 if leaf.eax != 0 => leaf.eax = leaf.eax & 0x3fff | ((1 << id_bits) - 1) << 26,
                0x8000_0008 => leaf.ecx = id_bits << 12 | (count - 1),
                0x8000_001e => (leaf.eax, leaf.ebx, leaf.ecx) = (index, index, 0),
                _ => {}
            }
        }
        for function in TOPOLOGY_LEAVES {
            let flags = KVM_CPUID_FLAG_SIGNIFCANT_INDEX;
            let common = kvm_cpuid_entry2 { function, flags, edx: index, ..Default::default() };
            for (level, (eax, ebx, kind)) in (0..).zip([(0, 1, 1), (id_bits, count, 2), (0, 0, 0)]) {
                leaves.push(kvm_cpuid_entry2 { index: level, eax, ebx, ecx: kind << 8 | level, ..common });
            }
        }
        fd.set_cpuid2(&CpuId::from_entries(&leaves).context("too many CPUID leaves")?).context("KVM_SET_CPUID2 failed")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn amx_and_cet_are_hidden_and_nothing_else() {
        let full =
            |(function, index)| kvm_cpuid_entry2 { function, index, eax: !0, ecx: !0, edx: !0, ..Default::default() };
        let features = Features::new([(1, 0), (7, 0), (7, 1), (0xd, 0), (0xd, 1), (0xd, 2)].map(full).into(), false);
        let cleared = |word: u32| Vec::from_iter((0..32).filter(|bit| word >> bit & 1 == 0));
        let cleared = features.leaves.iter().map(|leaf| [leaf.eax, leaf.ecx, leaf.edx].map(cleared));
        // The numbers of the bits, from Intel's manual.
        let expected: [[&[u32]; 3]; 6] = [
            [&[], &[], &[]],
            [&[], &[7], &[20, 22, 24, 25]],
            [&[21], &[], &[8]],
            [&[17, 18], &[], &[]],
            [&[], &[11, 12], &[]],
            [&[], &[], &[]],
        ];
        assert_eq!(Vec::from_iter(cleared), expected);
    }
}
