//! Which of a repository's GGUF files a tag stands for.

use plimsoll_model::gguf::Variant;

const FILES: [&str; 13] = [
    "README.md",
    "Qwen3-8B-Q4_K_M.gguf",
    "Qwen3-8B-UD-Q4_K_XL.gguf",
    "Qwen3-8B-UD-IQ2_M.gguf",
    "qwen3-8b.q8_0.gguf",
    "Qwen3-8B-IQ4_XS.gguf",
    "Qwen3-8B-F16.gguf",
    "BF16/Qwen3-8B-BF16-00002-of-00002.gguf",
    "BF16/Qwen3-8B-BF16-00001-of-00002.gguf",
    "mmproj-F16.gguf",
    "Qwen3-8B.imatrix.gguf",
    "imatrix_unsloth.gguf",
    "MTP/mtp-Qwen3-8B-Q8_0.gguf",
];

fn variants(files: &[&str]) -> Vec<Variant> {
    Variant::all_in(&Vec::from_iter(files.iter().map(|&name| name.to_owned())))
}

fn chosen(files: &[&str], wanted: Option<&str>) -> Option<Vec<String>> {
    Variant::choose(&variants(files), wanted).map(|variant| variant.files.clone())
}

#[test]
fn each_model_has_a_tag_and_a_projector_is_no_model() {
    let variants = variants(&FILES);
    let tags = Vec::from_iter(variants.iter().map(|variant| variant.tag.as_str()));
    let expected = [
        "Q4_K_M",
        "UD-Q4_K_XL",
        "UD-IQ2_M",
        "q8_0",
        "IQ4_XS",
        "F16",
        "BF16",
    ];
    assert_eq!(tags, expected);
    let unsupported = variants.iter().filter(|variant| !variant.is_supported());
    assert_eq!(
        Vec::from_iter(unsupported.map(|own| &own.tag)),
        ["UD-IQ2_M"]
    );
}

#[test]
fn a_tag_in_any_case_the_end_of_one_or_a_name_picks_a_variant() {
    for (wanted, expected) in [
        ("q4_k_m", &[FILES[1]][..]),
        ("Q4_K_XL", &[FILES[2]]),
        ("Q8_0", &[FILES[4]]),
        ("Qwen3-8B-IQ4_XS.gguf", &[FILES[5]]),
        ("F16", &[FILES[6]]),
        ("bf16", &[FILES[8], FILES[7]]),
    ] {
        assert_eq!(chosen(&FILES, Some(wanted)).unwrap(), expected);
    }
}

#[test]
fn nothing_is_guessed_among_several() {
    for wanted in [None, Some("Q4_K"), Some("Q4_XS"), Some("M")] {
        assert_eq!(chosen(&FILES, wanted), None, "{wanted:?}");
    }
    assert_eq!(chosen(&[FILES[1], FILES[9]], None).unwrap(), [FILES[1]]);

    let two_models = ["base-Q4_0.gguf", "chat-Q4_0.gguf"];
    assert_eq!(chosen(&two_models, Some("Q4_0")), None);
    assert_eq!(variants(&two_models)[1].tag, "chat-Q4_0");
    assert_eq!(
        chosen(&two_models, Some("chat-Q4_0")).unwrap(),
        [two_models[1]]
    );
}
