//! Writers of the formats, from the kernel's documentation.

const BASE: u64 = 0xffff_ffff_8100_0000;

/// The kallsyms tables for the output of `nm -n`, to be put at `origin`.
pub fn kallsyms(listing: &str, version: u32, origin: u64) -> Vec<u8> {
    let (mut offsets, mut names, mut markers) = (Vec::new(), Vec::new(), Vec::new());
    let (mut addresses, marker) = (Vec::new(), if version < 420 { 8 } else { 4 });
    for (index, line) in listing.lines().enumerate() {
        let (addr, text) = line.split_once(' ').unwrap();
        let addr = u64::from_str_radix(addr, 16).unwrap();
        offsets.extend((if addr < BASE { addr } else { (BASE - 1).wrapping_sub(addr) } as u32).to_le_bytes());
        addresses.push(addr);
        markers.extend(names.len().to_le_bytes().into_iter().take(if index % 256 == 0 { marker } else { 0 }));
        let packed = text.replace(' ', "").replace("vfs_", "\x01");
        match packed.len() {
            length @ ..128 => names.push(length as u8),
            length => names.extend([length as u8 | 0x80, (length >> 7) as u8]),
        }
        names.extend(packed.bytes());
    }
    let (mut tokens, mut index) = (Vec::new(), Vec::new());
    for token in 0..=255 {
        index.extend((tokens.len() as u16).to_le_bytes());
        tokens.extend(if token < 2 { b"vfs_\0".to_vec() } else { vec![token, 0] });
    }
    let count = listing.lines().count();
    let (base, order) = (BASE.to_le_bytes().to_vec(), vec![0; 3 * count]);
    let count = (count as u32).to_le_bytes().to_vec();
    let aligned = |mut part: Vec<u8>| {
        part.resize(part.len().next_multiple_of(if version < 700 { 8 } else { 4 }), 0);
        part
    };
    match version {
        ..604 => [offsets, base, count, names, markers, order, tokens, index].map(aligned).concat(),
        604..700 => [count, names, markers, tokens, index, offsets, base, order].map(aligned).concat(),
        700.. => {
            let mut table = [count, names, markers, tokens, index].map(aligned).concat();
            for addr in addresses {
                table.extend((addr.wrapping_sub(origin + table.len() as u64) as u32).to_le_bytes());
            }
            [table, order].concat()
        }
    }
}

#[derive(Default)]
struct Btf {
    words: Vec<u32>,
    strings: Vec<u8>,
    count: u32,
}

impl Btf {
    fn string(&mut self, text: &str) -> u32 {
        let offset = self.strings.len() as u32;
        self.strings.extend(text.bytes().chain([0]));
        offset
    }

    /// Adds an entry whose items each start with a name, and returns its id.
    fn add(&mut self, kind: u32, name: &str, operand: u32, items: &[(&str, &[u32])]) -> u32 {
        let name = self.string(name);
        self.words.extend([name, kind << 24 | items.len() as u32, operand]);
        for (name, rest) in items {
            let name = self.string(name);
            self.words.extend([name].iter().chain(*rest));
        }
        self.count += 1;
        self.count
    }

    fn function(&mut self, name: &str, result: u32, parameters: &[(&str, &[u32])]) {
        let prototype = self.add(13, "", result, parameters);
        self.add(12, name, prototype, &[]);
    }

    fn section(&self, first_word: usize, first_byte: usize) -> Vec<u8> {
        let (words, strings) = (&self.words[first_word..], &self.strings[first_byte..]);
        let size = words.len() as u32 * 4;
        let header = [0x0001_eb9f, 24, 0, size, size, strings.len() as u32];
        header.iter().chain(words).flat_map(|word| word.to_le_bytes()).chain(strings.iter().copied()).collect()
    }
}

/// The kernel's types, and the module's on top of them.
///
/// ```c
/// struct pair { long low, high; };
/// struct task { long state; union { char comm[16]; struct pair times; }; long flag:3; enum mode { OFF = -1 } mode; };
/// long vfs_read(struct task *task, const char *path, ...);
/// void wide(struct pair pair, long c, long d, long e, long f, long g);
/// void twice(long a); void twice(struct task *b);
///
/// struct card { long id; struct task owner; };
/// long transmit(struct card *card);
/// ```
pub fn btf() -> (Vec<u8>, Vec<u8>) {
    const FLAG: u32 = 0x80;
    let mut btf = Btf::default();
    btf.string("");
    let long = btf.add(1, "long", 8, &[]);
    btf.words.push(1 << 24 | 64);
    let char = btf.add(1, "char", 1, &[]);
    btf.words.push(8);
    let comm = btf.add(3, "", 0, &[]);
    btf.words.extend([char, long, 16]);
    let pair = btf.add(4, "pair", 16, &[("low", &[long, 0]), ("high", &[long, 64])]);
    let either = btf.add(5, "", 16, &[("comm", &[comm, 0]), ("times", &[pair, 0])]);
    let mode = btf.add(6 | FLAG, "mode", 4, &[("OFF", &[u32::MAX])]);
    let members: [(_, &[_]); 4] =
        [("state", &[long, 0]), ("", &[either, 64]), ("flag", &[long, 3 << 24 | 192]), ("mode", &[mode, 224])];
    let task = btf.add(4 | FLAG, "task", 32, &members);
    let (forward, constant) = (btf.add(7, "task", 0, &[]), btf.add(10, "", char, &[]));
    let (to_task, to_text) = (btf.add(2, "", forward, &[]), btf.add(2, "", constant, &[]));
    btf.function("vfs_read", long, &[("task", &[to_task]), ("path", &[to_text]), ("", &[0])]);
    let long: &[u32] = &[long];
    btf.function("wide", 0, &[("pair", &[pair]), ("c", long), ("d", long), ("e", long), ("f", long), ("g", long)]);
    btf.function("twice", 0, &[("a", long)]);
    btf.function("twice", 0, &[("b", &[to_task])]);
    let (kernel, words, bytes) = (btf.section(0, 0), btf.words.len(), btf.strings.len());
    let card = btf.add(4, "card", 40, &[("id", &[long[0], 0]), ("owner", &[task, 64])]);
    let to_card = btf.add(2, "", card, &[]);
    btf.function("transmit", long[0], &[("card", &[to_card])]);
    (kernel, btf.section(words, bytes))
}

/// The types of a module from outside the kernel's tree: whole, and as an outline of the kernel's with the rest.
///
/// ```c
/// struct card { struct task *owner; int speed; };
/// int transmit(struct card *card);
/// int start(struct task *task);
/// ```
pub fn btf_out_of_tree() -> [Vec<u8>; 3] {
    let [(whole, ..), (split, outline, (words, bytes))] = [(7, 0), (4, 32)].map(|(kind, size)| {
        let mut btf = Btf::default();
        btf.string("");
        let task = btf.add(kind, "task", size, &[]);
        let int = btf.add(1, "int", 4, &[]);
        btf.words.push(1 << 24 | 32);
        let (outline, ends) = (btf.section(0, 0), (btf.words.len(), btf.strings.len()));
        let to_task = btf.add(2, "", task, &[]);
        let card = btf.add(4, "card", 16, &[("owner", &[to_task, 0]), ("speed", &[int, 64])]);
        let to_card = btf.add(2, "", card, &[]);
        btf.function("transmit", int, &[("card", &[to_card])]);
        btf.function("start", int, &[("task", &[to_task])]);
        (btf, outline, ends)
    });
    [whole.section(0, 0), outline, split.section(words, bytes)]
}

/// A bzImage around `payload`.
pub fn bzimage(payload: &[u8]) -> Vec<u8> {
    let mut file = vec![0; 3 * 512 + 0x40];
    file[0x1f1] = 2;
    file[0x200..0x208].copy_from_slice(b"\xeb\x6aHdrS\x0f\x02");
    file[0x248..0x250].copy_from_slice(&[0x40, payload.len() as u32].map(u32::to_le_bytes).concat());
    [&file, payload, &[0xcc; 32]].concat()
}
