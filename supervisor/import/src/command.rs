//! Patterns for a whole command line, as entries of `[exec]`.

/// What a shell does not hand to a program as it is, or our globs read in their own way.
const SPECIAL: [char; 19] = [
    '|', '&', ';', '<', '>', '(', ')', '$', '`', '\\', '"', '\'', '~', '!', '#', '[', ']', '{', '}',
];

/// A shell does these itself, and starts no program that a rule could stop.
const BUILT_IN: &str = ". alias cd echo eval exec export kill printf set source trap unset";

/// An entry for `deny` or `ask` that matches at least the same commands.
pub fn restriction(pattern: &str) -> Option<String> {
    let mut words = pattern.split_whitespace();
    let program = words.next().filter(|it| !it.starts_with(['*', '?']) && !it.contains('='))?;
    if BUILT_IN.split(' ').any(|it| it == program.trim_end_matches('*')) {
        return None;
    }
    // Our words may have gaps between them, but none of them spans two arguments.
    let words = std::iter::once(program).chain(words).filter_map(|word| {
        let text = word.trim_start_matches(['*', '?']);
        let piece = text.split(['*', '?']).next().filter(|it| !it.is_empty())?;
        let star = |is_cut: bool| if is_cut { "*" } else { "" };
        Some(format!("{}{piece}{}", star(text != word), star(piece != text)))
    });
    (!pattern.contains(SPECIAL)).then(|| words.collect::<Vec<_>>().join(" "))
}

/// An entry for `allow`. Ours take any further arguments, so the pattern must too.
pub fn grant(pattern: &str) -> Option<String> {
    let words = pattern.strip_suffix(" **")?;
    // A path would cover all the programs beneath it.
    let is_name = !words.split(' ').next()?.contains('/');
    (is_name && !words.contains(SPECIAL) && !words.contains(['*', '?'])).then(|| words.into())
}
