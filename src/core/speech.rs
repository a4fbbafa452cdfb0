//! What is asked of a model of speech, and the languages that it may know.

use crate::generation::SamplingParams;

/// Whisper's codes and names. Where a code comes twice, its first name is the usual one.
const LANGUAGES: &str = "en:english,zh:chinese,de:german,es:spanish,ru:russian,ko:korean,\
    fr:french,ja:japanese,pt:portuguese,tr:turkish,pl:polish,ca:catalan,nl:dutch,ar:arabic,\
    sv:swedish,it:italian,id:indonesian,hi:hindi,fi:finnish,vi:vietnamese,he:hebrew,\
    uk:ukrainian,el:greek,ms:malay,cs:czech,ro:romanian,da:danish,hu:hungarian,ta:tamil,\
    no:norwegian,th:thai,ur:urdu,hr:croatian,bg:bulgarian,lt:lithuanian,la:latin,mi:maori,\
    ml:malayalam,cy:welsh,sk:slovak,te:telugu,fa:persian,lv:latvian,bn:bengali,sr:serbian,\
    az:azerbaijani,sl:slovenian,kn:kannada,et:estonian,mk:macedonian,br:breton,eu:basque,\
    is:icelandic,hy:armenian,ne:nepali,mn:mongolian,bs:bosnian,kk:kazakh,sq:albanian,\
    sw:swahili,gl:galician,mr:marathi,pa:punjabi,si:sinhala,km:khmer,sn:shona,yo:yoruba,\
    so:somali,af:afrikaans,oc:occitan,ka:georgian,be:belarusian,tg:tajik,sd:sindhi,gu:gujarati,\
    am:amharic,yi:yiddish,lo:lao,uz:uzbek,fo:faroese,ht:haitian creole,ps:pashto,tk:turkmen,\
    nn:nynorsk,mt:maltese,sa:sanskrit,lb:luxembourgish,my:myanmar,bo:tibetan,tl:tagalog,\
    mg:malagasy,as:assamese,tt:tatar,haw:hawaiian,ln:lingala,ha:hausa,ba:bashkir,jw:javanese,\
    su:sundanese,yue:cantonese,my:burmese,ca:valencian,nl:flemish,ht:haitian,lb:letzeburgesch,\
    ps:pushto,pa:panjabi,ro:moldavian,ro:moldovan,si:sinhalese,es:castilian,zh:mandarin";

#[derive(Debug, Clone, Default)]
pub struct Transcription {
    /// A code or a name. Without one, the model detects it.
    pub language: Option<String>,
    /// Whether to translate into English. `None` leaves it to the checkpoint.
    pub translates: Option<bool>,
    /// Text that the model takes to have come before the recording.
    pub prompt: Option<String>,
    pub has_timestamps: bool,
    pub names_language: bool,
    /// The answer is OpenAI's `verbose_json`, and not the pipeline's.
    pub is_verbose: bool,
    pub sampling: SamplingParams,
    pub seed: Option<u64>,
}

/// Each code with a name.
pub fn languages() -> impl Iterator<Item = (&'static str, &'static str)> {
    LANGUAGES.split(',').filter_map(|entry| entry.split_once(':'))
}
