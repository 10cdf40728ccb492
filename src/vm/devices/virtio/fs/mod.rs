//! A host folder as a virtio file system, which speaks FUSE.

mod fuse;
#[cfg(test)]
mod tests;
mod tree;

use std::path::Path;
use std::sync::Mutex;

use self::tree::Tree;
use super::device::{Backend, Description};
use super::queue::Chain;
use crate::error::{Context, Result};
use crate::sync::lock;
use crate::vm::bus::Dma;
use crate::vm::devices::storage::Activity;

const DEVICE_ID: u16 = 26;
const TAG_SIZE: usize = 36;

pub(in crate::vm) struct SharedFolder {
    /// The name by which the guest mounts it.
    tag: String,
    tree: Mutex<Tree>,
    activity: Activity,
}

impl SharedFolder {
    pub fn open(path: &Path, is_writable: bool, tag: String, activity: Activity) -> Result<Self> {
        let tree = Tree::open(path, is_writable).context(format_args!("cannot share {}", path.display()))?;
        Ok(Self { tag, tree: tree.into(), activity })
    }
}

impl Backend for SharedFolder {
    /// One queue is for urgent requests, and one for the rest.
    fn description(&self) -> Description {
        let tag = self.tag.bytes().chain(std::iter::repeat(0)).take(TAG_SIZE);
        Description { id: DEVICE_ID, features: 0, queues: 2, configuration: tag.chain(1u32.to_le_bytes()).collect() }
    }

    fn answer(&self, chain: &Chain, dma: &Dma<'_>) -> u32 {
        self.activity.note();
        let mut request = vec![0; chain.readable.len().min(fuse::MAX_MESSAGE)];
        let is_readable = chain.readable.read(0, &mut request, dma);
        let reply = is_readable.then(|| fuse::answer(&mut lock(&self.tree), &request)).flatten();
        reply.filter(|reply| chain.writable.write(0, reply, dma.store)).map_or(0, |reply| reply.len() as u32)
    }
}
