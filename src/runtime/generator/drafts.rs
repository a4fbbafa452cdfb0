//! Guesses a sequence's next tokens, from what followed its last ones before.

/// A shorter match is too often chance.
const LEAST_MATCH: usize = 3;
/// A longer match makes a guess no surer.
const LONGEST_MATCH: usize = 24;

/// What followed the longest and latest earlier match of the last tokens. A longer match is trusted
/// further. The search reads each token, which is little beside what attention does with them.
pub fn guess(tokens: &[u32], most: usize) -> Vec<u32> {
    let mut matched = LEAST_MATCH - 1;
    let mut source = None;
    for end in (1..tokens.len()).rev() {
        let pairs = tokens[..end].iter().rev().zip(tokens.iter().rev());
        let length = pairs.take(LONGEST_MATCH).take_while(|(a, b)| a == b).count();
        if length > matched {
            matched = length;
            source = Some(end);
        }
        if matched == LONGEST_MATCH {
            break;
        }
    }
    let Some(source) = source else { return Vec::new() };
    tokens[source..].iter().copied().cycle().take(most.min(matched / 2 + 1)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_longest_match_is_followed() {
        assert_eq!(guess(&[1, 2, 3, 4, 5, 6, 7, 8, 2, 3, 4, 9, 1, 2, 3, 4], 8), [5, 6, 7]);
        assert_eq!(guess(&[1, 2, 3, 4, 5, 1, 2, 3], 1), [4]);
        assert_eq!(guess(&[1, 2, 1, 2, 1, 2, 1, 2], 8), [1, 2, 1, 2]);
        assert!(guess(&[1, 2, 3, 4, 9, 2, 3], 8).is_empty());
    }
}
