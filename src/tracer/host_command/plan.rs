//! What init.c is told to do, and how input reaches it.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::root::Root;
use crate::vm::share_tag;

/// Init asks for so many bytes of piped input each time that it flips the serial port's OUT1. A steady flow would keep
/// the kernel in its interrupt handler until its buffers overflowed.
pub(in crate::tracer) const BLOCK: usize = 2048;
const ESCAPE: u8 = 0xfe;
pub(in crate::tracer) const END_OF_INPUT: [u8; 2] = [ESCAPE, 0];

/// Piped `input` as it goes through the serial port, which has no end of file of its own.
pub(in crate::tracer) fn escape(input: &[u8]) -> Vec<u8> {
    input.iter().flat_map(|byte| std::iter::repeat_n(*byte, if *byte == ESCAPE { 2 } else { 1 })).collect()
}

pub(super) struct Plan<'a> {
    /// In the initramfs, in the order in which they load.
    pub modules: &'a [PathBuf],
    pub root: &'a Root,
    /// Empty if there is none.
    pub program: &'a Path,
    pub folder: &'a Path,
    pub has_terminal: bool,
    pub arguments: &'a [String],
    pub environment: &'a [OsString],
}

impl Plan<'_> {
    pub fn to_bytes(&self) -> Vec<u8> {
        let Root { read_only, writable, .. } = self.root;
        let shares = read_only.iter().map(|it| (it, "read-only")).chain(writable.iter().map(|it| (it, "writable")));
        let mut shares = Vec::from_iter(shares.enumerate());
        // A folder would hide those within it that were mounted before.
        shares.sort_by_key(|(_, (path, _))| *path);
        let shares = shares
            .into_iter()
            .flat_map(|(index, (path, access))| [OsString::from(share_tag(index)), path.into(), access.into()]);
        let streams = Path::new(if self.has_terminal { "terminal" } else { "pipes" });
        let settings = [self.program, self.folder, streams];
        [list(self.modules), list(shares), list(settings), list(self.arguments), list(self.environment)].concat()
    }
}

/// The mark before each word tells an empty one from the end.
fn list(words: impl IntoIterator<Item: AsRef<OsStr>>) -> Vec<u8> {
    words.into_iter().flat_map(|word| [b"+", word.as_ref().as_bytes(), b"\0"].concat()).chain([0]).collect()
}
