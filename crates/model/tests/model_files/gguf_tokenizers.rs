//! Tokenizers that are built from llama.cpp's own vocabularies, against the ids recorded beside
//! them. `make test` fetches llama.cpp, and says where it is in `LLAMA_CPP`.

use std::{env, fs, path::Path};

use plimsoll_model::{ModelError, text::TextFiles};
use tokenizers::Tokenizer;

use crate::folder::assert_refused;

/// Returns the end tokens.
fn assert_gives_the_recorded_ids(name: &str, bos: Option<u32>) -> Vec<u32> {
    let source = env::var("LLAMA_CPP").expect("`make test` sets LLAMA_CPP");
    let path = |ending: &str| Path::new(&source).join(format!("models/ggml-vocab-{name}.{ending}"));
    let text = TextFiles::read(&path("gguf")).unwrap();
    let tokenizer = Tokenizer::from_bytes(&text.tokenizer_json).unwrap();

    let inputs = fs::read_to_string(path("gguf.inp")).unwrap();
    let inputs = Vec::from_iter(inputs.split_terminator("\n__ggml_vocab_test__\n"));
    let outputs = fs::read_to_string(path("gguf.out")).unwrap();
    assert_eq!(inputs.len(), outputs.lines().count());
    assert!(inputs.len() > 40);
    for (input, line) in inputs.into_iter().zip(outputs.lines()) {
        let expected = Vec::from_iter(line.split_whitespace().map(|id| id.parse::<u32>().unwrap()));
        let ids = |adds_special| {
            tokenizer
                .encode(input, adds_special)
                .unwrap()
                .get_ids()
                .to_vec()
        };
        assert_eq!(ids(false), expected, "{input:?}");
        assert_eq!(ids(true), [bos.as_slice(), &expected].concat(), "{input:?}");
        assert_eq!(tokenizer.decode(&expected, false).unwrap(), input);
    }
    text.defaults.end_token_ids
}

macro_rules! vocabularies {
    ($($test:ident: $name:literal, $bos:expr, $end_tokens:expr;)*) => {
        $(#[test]
        fn $test() {
            assert_eq!(assert_gives_the_recorded_ids($name, $bos), $end_tokens);
        })*
    };
}

vocabularies! {
    llama_2_and_mistral: "llama-spm", Some(1), [2];
    llama_3: "llama-bpe", Some(128_000), [128_001, 128_009];
    qwen2_and_qwen3: "qwen2", None, [151_643, 151_645];
    qwen3_5: "qwen35", None, [151_643, 151_645];
    gemma_4: "gemma-4", Some(2), [1, 50, 106];
    phi_3: "phi-3", Some(1), [32_000, 32_007];
    granite: "refact", None, [0];
    granite_code: "starcoder", None, [0];
    deepseek_coder: "deepseek-coder", Some(32_013), [32_014];
    gpt_2: "gpt-2", None, [50_256];
}

/// A SentencePiece vocabulary in which no token is marked as special. Token 0 is the BOS.
fn read_unmarked(tokens: &[String], template: &str) -> Result<TextFiles, ModelError> {
    let string = |text: &str| [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat();
    let array = |kind: u32| {
        [
            &kind.to_le_bytes()[..],
            &(tokens.len() as u64).to_le_bytes(),
        ]
        .concat()
    };
    let texts = Vec::from_iter(tokens.iter().flat_map(|text| string(text)));
    let entries: [(&str, u32, Vec<u8>); 6] = [
        ("ggml.model", 8, string("llama")),
        ("ggml.tokens", 9, [array(8), texts].concat()),
        (
            "ggml.scores",
            9,
            [array(6), vec![0; 4 * tokens.len()]].concat(),
        ),
        ("ggml.bos_token_id", 4, vec![0; 4]),
        ("ggml.add_bos_token", 7, vec![1]),
        ("chat_template", 8, string(template)),
    ];
    let mut bytes = [&b"GGUF\x03\0\0\0"[..], &[0; 8], &6_u64.to_le_bytes()].concat();
    for (key, kind, value) in entries {
        bytes.extend(string(&format!("tokenizer.{key}")));
        bytes.extend(kind.to_le_bytes());
        bytes.extend(value);
    }
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, bytes).unwrap();
    TextFiles::read(file.path())
}

#[test]
fn an_unmarked_end_token_and_a_template_without_its_bos_are_read_as_llama_cpp_reads_them() {
    let tokens = ["<s>", "a", "<end_of_turn>"].map(str::to_owned);
    for (template, expected) in [
        ("a", "{{ bos_token }}a"),
        ("{{ bos_token }}a", "{{ bos_token }}a"),
        ("<s>a", "<s>a"),
    ] {
        let text = read_unmarked(&tokens, template).unwrap();
        assert_eq!(text.chat_template.unwrap(), expected);
        assert_eq!(text.defaults.end_token_ids, [2]);
    }
}

#[test]
fn a_small_vocabulary_cannot_make_a_huge_tokenizer() {
    let tokens = Vec::from_iter((1..=2048).map(|length| "a".repeat(length)));
    assert_refused(read_unmarked(&tokens, ""), "merged in too many ways");
}
