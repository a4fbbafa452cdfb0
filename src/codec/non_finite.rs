//! Python writes `NaN` and `Infinity` into JSON, and serde_json refuses them even where it only has
//! to find the end of a value.

use std::borrow::Cow;

/// Each with a number of the same length.
const MASKS: [(&str, &str); 2] = [("NaN", "0.0"), ("Infinity", "0.000000")];

/// JSON with a number in place of each, so that every offset is as it was.
pub struct Masked<'a> {
    original: &'a str,
    pub text: Cow<'a, str>,
}

impl<'a> Masked<'a> {
    pub fn of(original: &'a str) -> Self {
        let mut text = Cow::Borrowed(original);
        let mut is_in_string = false;
        let mut at = 0;
        let bytes = original.as_bytes();
        loop {
            let rest = bytes.get(at..).unwrap_or_default();
            let next = if is_in_string {
                memchr::memchr2(b'"', b'\\', rest)
            } else {
                memchr::memchr3(b'"', b'N', b'I', rest)
            };
            let Some(next) = next else { return Self { original, text } };
            at += next;
            match bytes[at] {
                b'"' => is_in_string = !is_in_string,
                b'\\' => at += 1,
                _ => {
                    for (word, mask) in
                        MASKS.iter().filter(|(word, _)| original[at..].starts_with(word))
                    {
                        text.to_mut().replace_range(at..at + word.len(), mask);
                    }
                }
            }
            at += 1;
        }
    }

    /// What a `part` of [`Self::text`] was.
    pub fn unmask(&self, part: &str) -> &'a str {
        let start = part.as_ptr().addr() - self.text.as_ptr().addr();
        &self.original[start..start + part.len()]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_is_outside_strings_is_masked() {
        let masked = Masked::of(r#"{"NaN\"é": [NaN, -Infinity], "\\": NaN, "I": "\é"}"#);
        assert_eq!(masked.text, r#"{"NaN\"é": [0.0, -0.000000], "\\": 0.0, "I": "\é"}"#);
        assert_eq!(masked.unmask(&masked.text[12..28]), "[NaN, -Infinity]");
    }
}
