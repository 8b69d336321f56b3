//! Globs as a trie-shaped NFA: patterns share nodes for as long as they read alike.

use std::os::unix::ffi::OsStrExt;

use agent_run_matcher::{Entry, List, Matches};

use crate::glob::{Class, Part, PathGlob, Token, continues};

pub type NodeId = u32;

/// The bytes on which a node stays where it is.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Repeat {
    #[default]
    Nothing,
    /// The rest of a character that `?` or a class began.
    Continuation,
    /// `*`
    WithinName,
    /// `**`
    Everything,
}

impl Repeat {
    pub fn takes(self, byte: u8) -> bool {
        match self {
            Repeat::Nothing => false,
            Repeat::Continuation => continues(byte),
            Repeat::WithinName => byte != b'/',
            Repeat::Everything => true,
        }
    }
}

#[derive(Default)]
pub struct Node {
    pub repeat: Repeat,
    pub bytes: Vec<(u8, NodeId)>,
    pub classes: Vec<(Class, NodeId)>,
    /// Reached without reading a byte.
    star: Option<NodeId>,
    /// Also reached without reading a byte: the node that skips components, and the one after them.
    any: Option<(NodeId, NodeId)>,
    pub accepts: Vec<(List, Entry)>,
}

pub struct Nfa {
    pub nodes: Vec<Node>,
}

impl Default for Nfa {
    fn default() -> Nfa {
        Nfa { nodes: vec![Node::default()] }
    }
}

impl Nfa {
    pub const ROOT: NodeId = 0;

    pub fn node(&self, id: NodeId) -> &Node {
        &self.nodes[id as usize]
    }

    pub fn add(&mut self, glob: &PathGlob, list: List, entry: Entry) {
        let prefix = glob.prefix.as_os_str().as_bytes();
        let prefix = prefix.trim_suffix(b"/");
        let mut at = prefix.iter().fold(Nfa::ROOT, |at, &byte| self.follow(at, Token::Byte(byte)));
        let mut after_any = false;
        for part in &glob.rest {
            if !after_any {
                at = self.follow(at, Token::Byte(b'/'));
            }
            after_any = *part == Part::Any;
            at = match part {
                Part::Any => self.follow_any(at),
                Part::Name(tokens) => tokens.iter().fold(at, |at, &token| self.follow(at, token)),
            };
        }
        self.nodes[at as usize].accepts.push((list, entry));
    }

    fn push(&mut self, repeat: Repeat) -> NodeId {
        self.nodes.push(Node { repeat, ..Node::default() });
        self.nodes.len() as NodeId - 1
    }

    fn follow(&mut self, from: NodeId, token: Token) -> NodeId {
        let node = self.node(from);
        let (known, repeat) = match token {
            Token::Star if node.repeat == Repeat::WithinName => return from,
            Token::Star => (node.star, Repeat::WithinName),
            Token::Byte(byte) => (find(&node.bytes, byte), Repeat::Nothing),
            Token::One(class) => (find(&node.classes, class), Repeat::Continuation),
        };
        known.unwrap_or_else(|| {
            let to = self.push(repeat);
            let node = &mut self.nodes[from as usize];
            match token {
                Token::Star => node.star = Some(to),
                Token::Byte(byte) => node.bytes.push((byte, to)),
                Token::One(class) => node.classes.push((class, to)),
            }
            to
        })
    }

    fn follow_any(&mut self, from: NodeId) -> NodeId {
        if let Some((_, after)) = self.node(from).any {
            return after;
        }
        let skip = self.push(Repeat::Everything);
        let after = self.follow(skip, Token::Byte(b'/'));
        self.nodes[from as usize].any = Some((skip, after));
        after
    }

    /// Takes out of `set` each trailing `*` that a later entry's trailing `*` outranks. Both stay to
    /// the end of the name, so only the later can matter, and `*a*`, `*b*`, ... need no state for each
    /// combination.
    pub fn drop_outranked(&self, set: &mut Vec<NodeId>) {
        let trailing = |id: &NodeId| match self.node(*id) {
            Node { repeat: Repeat::WithinName, bytes, classes, accepts, .. }
                if bytes.is_empty() && classes.is_empty() =>
            {
                <[_; 1]>::try_from(accepts.as_slice()).ok().map(|[only]| only)
            }
            _ => None,
        };
        let mut last = Matches::default();
        for (list, entry) in set.iter().filter_map(trailing) {
            last.0[list as usize] = entry.max(last[list]);
        }
        if last != Matches::default() {
            set.retain(|id| trailing(id).is_none_or(|(list, entry)| entry == last[list]));
        }
    }

    /// Adds `id` to `set`, with what it reaches for free. A node that only leads on is left out, so
    /// that sets which behave alike are equal.
    pub fn enter(&self, id: NodeId, set: &mut Vec<NodeId>) {
        let node = self.node(id);
        let idle = node.bytes.is_empty() && node.classes.is_empty() && node.accepts.is_empty();
        if !idle || node.repeat != Repeat::Nothing {
            set.push(id);
        }
        if let Some(star) = node.star {
            self.enter(star, set);
        }
        if let Some((skip, after)) = node.any {
            set.push(skip);
            self.enter(after, set);
        }
    }
}

fn find<T: PartialEq>(edges: &[(T, NodeId)], label: T) -> Option<NodeId> {
    edges.iter().find(|(known, _)| *known == label).map(|(_, to)| *to)
}
