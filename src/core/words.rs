//! Words, and the spaces between them.

/// Whether one of these lists, whose words have spaces between them, has this word.
pub fn is_among(word: &str, lists: &[&str]) -> bool {
    lists.iter().flat_map(|list| list.split(' ')).any(|known| known == word)
}

/// Takes out the spaces before punctuation, as transformers' `clean_up_tokenization_spaces` does.
pub fn close_spaces(text: String) -> String {
    let spaced = [" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're"];
    spaced.iter().fold(text, |text, spaced| text.replace(spaced, spaced.trim()))
}
