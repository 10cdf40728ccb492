//! What the guest learns from `cpuid`: the host's features, on one package of single-threaded cores.

use kvm_bindings::{CpuId, KVM_CPUID_FLAG_SIGNIFCANT_INDEX, KVM_MAX_CPUID_ENTRIES, kvm_cpuid_entry2};
use kvm_ioctls::{Cap, VcpuFd};

use super::host;
use crate::error::{Context, Result};

const TOPOLOGY_LEAVES: [u32; 2] = [0xb, 0x1f];

pub(super) struct Features {
    leaves: Vec<kvm_cpuid_entry2>,
    has_deadline_timer: bool,
}

impl Features {
    pub fn of_host() -> Result<Self> {
        let kvm = host::open()?;
        let supported = kvm.get_supported_cpuid(KVM_MAX_CPUID_ENTRIES).context("KVM_GET_SUPPORTED_CPUID failed")?;
        Ok(Self { leaves: supported.as_slice().into(), has_deadline_timer: kvm.check_extension(Cap::TscDeadlineTimer) })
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
        self.leaves.iter_mut().filter(|leaf| (leaf.function, leaf.index) == (7, 0)).for_each(|leaf| leaf.ecx &= !PKU);
    }

    pub fn apply(&self, fd: &VcpuFd, index: u32, count: u32) -> Result<()> {
        const HYPERVISOR: u32 = 1 << 31;
        const MANY_CORES: u32 = 1 << 28;
        let id_bits = count.next_power_of_two().ilog2();
        let mut leaves =
            Vec::from_iter(self.leaves.iter().copied().filter(|leaf| !TOPOLOGY_LEAVES.contains(&leaf.function)));
        for leaf in &mut leaves {
            match leaf.function {
                1 => {
                    leaf.ebx = leaf.ebx & 0xffff | 1 << id_bits << 16 | index << 24;
                    leaf.ecx |= HYPERVISOR | u32::from(self.has_deadline_timer) << 24;
                    leaf.edx |= MANY_CORES;
                }
                4 if leaf.eax != 0 => leaf.eax = leaf.eax & 0x3fff | ((1 << id_bits) - 1) << 26,
                0x8000_0008 => leaf.ecx = id_bits << 12 | (count - 1),
                0x8000_001e => (leaf.eax, leaf.ebx, leaf.ecx) = (index, index, 0),
                _ => {}
            }
        }
        for function in TOPOLOGY_LEAVES {
            for (level, (eax, ebx, kind)) in (0..).zip([(0, 1, 1), (id_bits, count, 2), (0, 0, 0)]) {
                let (flags, ecx) = (KVM_CPUID_FLAG_SIGNIFCANT_INDEX, kind << 8 | level);
                leaves.push(kvm_cpuid_entry2 {
                    function,
                    index: level,
                    flags,
                    eax,
                    ebx,
                    ecx,
                    edx: index,
                    ..Default::default()
                });
            }
        }
        fd.set_cpuid2(&CpuId::from_entries(&leaves).context("too many CPUID leaves")?).context("KVM_SET_CPUID2 failed")
    }
}
