//! JSON that every reader takes in the same way. What a rule has judged must be what the other side
//! then acts on.

use std::fmt;

use serde::de::{Deserialize, Deserializer, Error, MapAccess, SeqAccess, Visitor};
use serde_json::{Map, Value};

/// Refuses a key that comes twice, since readers disagree about which one counts.
pub fn parse(bytes: &[u8]) -> serde_json::Result<Value> {
    serde_json::from_slice(bytes).map(|Strict(value)| value)
}

/// The same for values that follow one another.
pub fn parse_all(bytes: &[u8]) -> serde_json::Result<Vec<Value>> {
    let values = serde_json::Deserializer::from_slice(bytes).into_iter();
    values.map(|it| it.map(|Strict(value)| value)).collect()
}

/// Whether `value` has a key that is not `name`, and that some readers take for it. Go's ignores
/// letter case, as Unicode folds it.
pub fn has_lookalike(value: &Value, name: &str) -> bool {
    fn folded(text: &str) -> impl Iterator<Item = char> {
        text.chars().flat_map(char::to_uppercase).flat_map(char::to_lowercase)
    }
    let mut keys = value.as_object().into_iter().flat_map(Map::keys);
    keys.any(|key| key != name && folded(key).eq(folded(name)))
}

struct Strict(Value);

impl<'de> Deserialize<'de> for Strict {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Strict, D::Error> {
        deserializer.deserialize_any(Builder).map(Strict)
    }
}

struct Builder;

macro_rules! scalars {
    ($($visit:ident $type:ty,)*) => {
        $(fn $visit<E>(self, scalar: $type) -> Result<Value, E> { Ok(scalar.into()) })*
    };
}

impl<'de> Visitor<'de> for Builder {
    type Value = Value;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("JSON")
    }

    scalars! { visit_bool bool, visit_i64 i64, visit_u64 u64, visit_f64 f64, visit_str &str, }

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Value, A::Error> {
        let items = std::iter::from_fn(|| items.next_element().transpose());
        items.map(|item| item.map(|Strict(value)| value)).collect()
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Value, A::Error> {
        let mut object = Map::new();
        while let Some((key, Strict(value))) = entries.next_entry()? {
            if object.insert(key, value).is_some() {
                return Err(A::Error::custom("a key comes twice"));
            }
        }
        Ok(object.into())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use serde_json::json;

    use super::*;

    fn values() -> impl Strategy<Value = Value> {
        let leaf = prop_oneof![
            Just(Value::Null),
            any::<bool>().prop_map(Value::from),
            any::<i64>().prop_map(Value::from),
            any::<String>().prop_map(Value::from),
        ];
        leaf.prop_recursive(4, 32, 4, |inner| {
            prop_oneof![
                prop::collection::vec(inner.clone(), 0..4).prop_map(Value::from),
                prop::collection::vec((".{0,3}", inner), 0..4).prop_map(Value::from_iter),
            ]
        })
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(7), ..Default::default() })]

        #[test]
        fn it_reads_what_was_written_unless_a_key_comes_twice(value in values()) {
            let once = format!(r#"[{{"a":{value},"\u0062":0}}]"#);
            prop_assert_eq!(parse(once.as_bytes()).unwrap(), json!([{ "a": value, "b": 0 }]));
            let twice = format!(r#"[{{"a":{value},"\u0061":0}}]"#);
            prop_assert!(parse(twice.as_bytes()).is_err());
        }

        #[test]
        fn it_accepts_nothing_that_the_library_reads_otherwise(value in values(), at: usize, byte: u8) {
            let mut text = value.to_string().into_bytes();
            let at = at % text.len();
            text[at] = byte;
            if let Ok(read) = parse(&text) {
                prop_assert_eq!(read, serde_json::from_slice::<Value>(&text).unwrap());
            }
        }
    }

    #[test]
    fn a_lookalike_is_found_as_unicode_folds_it() {
        assert!(has_lookalike(&json!({ "param\u{17f}": 1 }), "params"));
        assert!(!has_lookalike(&json!({ "params": 1, "param": 1 }), "params"));
    }
}
