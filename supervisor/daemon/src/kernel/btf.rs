//! Just enough of the BTF format to find a structure's members. aya keeps its own reading of them
//! private, and an index of all the kernel's names would take longer than the rest of a launch.

const MAGIC: u16 = 0xeb9f;
const STRUCT: u32 = 4;
const UNION: u32 = 5;

pub struct Btf<'a> {
    /// Each type's words: its name, kind and count, size, and then what its kind adds.
    types: Vec<&'a [[u8; 4]]>,
    strings: &'a [u8],
}

fn word(words: &[[u8; 4]], index: usize) -> Option<u32> {
    words.get(index).copied().map(u32::from_ne_bytes)
}

fn kind(words: &[[u8; 4]]) -> Option<u32> {
    word(words, 1).map(|info| info >> 24 & 0x7f)
}

impl<'a> Btf<'a> {
    pub fn parse(raw: &'a [u8]) -> Option<Btf<'a>> {
        let header = raw.starts_with(&MAGIC.to_ne_bytes()).then_some(raw.as_chunks().0)?;
        let section = |at| {
            raw.get((word(header, 1)? + word(header, at)?) as usize..)?
                .get(..word(header, at + 1)? as usize)
        };
        // Type 0 is `void`, and is not written down.
        let (mut rest, mut types) = (section(2)?.as_chunks().0, vec![&[][..]]);
        while let Some(kind) = kind(rest) {
            let count = word(rest, 1)? as usize & 0xff_ffff;
            let added = match kind {
                2 | 7..=12 | 16 | 18 => 0,
                1 | 14 | 17 => 1,
                3 => 3,
                6 | 13 => 2 * count,
                STRUCT | UNION | 15 | 19 => 3 * count,
                _ => return None,
            };
            types.push(rest.split_off(..3 + added)?);
        }
        Some(Btf { types, strings: section(4)? })
    }

    fn is_named(&self, words: &[[u8; 4]], name: &str) -> bool {
        let text = word(words, 0).and_then(|at| self.strings.get(at as usize..));
        text.and_then(|text| text.strip_prefix(name.as_bytes()))
            .is_some_and(|rest| rest.first() == Some(&0))
    }

    /// The byte offset of `path`: a structure's name, then the members to go through.
    pub fn offset(&self, path: &str) -> Option<u32> {
        let mut names = path.split('.');
        let structure = names.next()?;
        let id = self
            .types
            .iter()
            .position(|it| kind(it) == Some(STRUCT) && self.is_named(it, structure))?;
        let step = |(bits, id), name| self.member(id, name).map(|(more, id)| (bits + more, id));
        names.try_fold((0, id), step).map(|(bits, _)| bits / 8)
    }

    /// A member's offset in bits, and its type. Anonymous members are looked into, as C does.
    fn member(&self, within: usize, name: &str) -> Option<(u32, usize)> {
        let words = self.types.get(within).filter(|it| matches!(kind(it), Some(STRUCT | UNION)))?;
        words[3..].chunks(3).find_map(|member| {
            // The top byte may hold a bit field's width.
            let (id, bits) = (word(member, 1)? as usize, word(member, 2)? & 0xff_ffff);
            if self.is_named(member, name) {
                return Some((bits, id));
            }
            self.is_named(member, "")
                .then(|| self.member(id, name))?
                .map(|(more, id)| (bits + more, id))
        })
    }
}
