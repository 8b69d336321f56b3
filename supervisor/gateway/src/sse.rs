//! Server-sent events. Each is parsed and written anew, so the agent finds its edges where we did.

use std::mem::take;

use crate::MAX_MESSAGE;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Event {
    /// The lines other than `data`, each with its newline.
    pub fields: Vec<u8>,
    pub data: Option<Vec<u8>>,
}

impl Event {
    pub fn size(&self) -> usize {
        self.fields.len() + self.data.as_ref().map_or(0, Vec::len)
    }

    pub fn write(&self, out: &mut Vec<u8>) {
        out.extend(&self.fields);
        for line in self.data.iter().flat_map(|data| data.split(|byte| *byte == b'\n')) {
            [b"data: ", line, b"\n"].iter().for_each(|part| out.extend(*part));
        }
        out.push(b'\n');
    }
}

/// Finds the events in a stream, wherever its pieces are cut.
#[derive(Default)]
pub struct Splitter {
    line: Vec<u8>,
    event: Event,
    /// A line may end in CR, LF or both.
    after_return: bool,
}

impl Splitter {
    /// The events that `piece` completes. `None` if one is too long.
    pub fn feed(&mut self, mut piece: &[u8]) -> Option<Vec<Event>> {
        let mut events = Vec::new();
        while let Some(first) = piece.first() {
            if take(&mut self.after_return) && *first == b'\n' {
                piece = &piece[1..];
                continue;
            }
            let end = memchr::memchr2(b'\r', b'\n', piece);
            self.line.extend(&piece[..end.unwrap_or(piece.len())]);
            if self.line.len() + self.event.size() > MAX_MESSAGE {
                return None;
            }
            let Some(end) = end else { break };
            (self.after_return, piece) = (piece[end] == b'\r', &piece[end + 1..]);
            events.extend(self.end_line());
        }
        Some(events)
    }

    /// What the stream has left unfinished. Some clients act on that.
    pub fn finish(mut self) -> Option<Event> {
        self.end_line().or_else(|| self.end_line())
    }

    fn end_line(&mut self) -> Option<Event> {
        let whole = take(&mut self.line);
        let mut line = &whole[..];
        while let Some(rest) = line.strip_prefix("\u{feff}".as_bytes()) {
            line = rest;
        }
        let value = match line.strip_prefix(b"data") {
            _ if line.is_empty() => {
                return Some(take(&mut self.event)).filter(|it| *it != Event::default());
            }
            Some([b':', b' ', value @ ..] | [b':', value @ ..] | value @ []) => value,
            _ => {
                self.event.fields.extend(line.iter().chain(b"\n"));
                return None;
            }
        };
        self.event.data.iter_mut().for_each(|data| data.push(b'\n'));
        self.event.data.get_or_insert_default().extend(value);
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn split<'a>(pieces: impl IntoIterator<Item = &'a [u8]>) -> Vec<Event> {
        let mut splitter = Splitter::default();
        let mut events: Vec<_> =
            pieces.into_iter().flat_map(|it| splitter.feed(it).unwrap()).collect();
        events.extend(splitter.finish());
        events
    }

    #[test]
    fn every_way_to_write_a_line_is_read() {
        let events = split(["\u{feff}data:a\r\ndata\rdata:  b\nid: 1\r\n\r\n\ndata: c".as_bytes()]);
        let first = Event { fields: b"id: 1\n".into(), data: Some(b"a\n\n b".into()) };
        assert_eq!(events, [first, Event { fields: Vec::new(), data: Some(b"c".into()) }]);
    }

    #[test]
    fn neither_cuts_nor_writing_anew_change_the_events() {
        let words = ["data", ":", " ", "\r", "\n", "\n", "event", "x", "\u{feff}"];
        let mut random = fastrand::Rng::with_seed(7);
        for _ in 0..5000 {
            let text: String =
                (0..random.usize(..30)).map(|_| words[random.usize(..words.len())]).collect();
            let events = split([text.as_bytes()]);
            assert_eq!(split(text.as_bytes().chunks(random.usize(1..5))), events, "{text:?}");
            let mut written = Vec::new();
            events.iter().for_each(|event| event.write(&mut written));
            assert_eq!(split([&written[..]]), events, "{text:?}");
        }
    }

    #[test]
    fn an_endless_event_is_given_up_on() {
        assert!(Splitter::default().feed(&vec![b'x'; MAX_MESSAGE]).is_some());
        assert!(Splitter::default().feed(&vec![b'x'; MAX_MESSAGE + 1]).is_none());
    }
}
