//! The names of GGUF files: split sets, and the tags that tell a model's quantisations apart.

use std::{
    collections::BTreeSet,
    fmt,
    path::{Path, PathBuf},
};

use plimsoll_units::Bytes;

use crate::config::ModelSpec;

/// Tags that start with one of these stand for types that are not read.
const UNSUPPORTED_TAGS: [&str; 6] = ["IQ1", "IQ2", "IQ3", "TQ", "Q1_", "NVFP4"];

/// Files that start with one of these are draft models or importance matrices.
const COMPANIONS: [&str; 5] = ["mtp-", "dflash-", "eagle3-", "dspark-", "imatrix"];

/// A name such as `model-00002-of-00005.gguf`.
struct SplitName<'a> {
    stem: &'a str,
    count: usize,
    /// What follows the count, from `.gguf` on.
    ending: &'a str,
}

impl<'a> SplitName<'a> {
    fn parse(name: &'a str) -> Option<Self> {
        let (start, end) = name.rsplit_once("-of-")?;
        let (stem, number) = start.rsplit_once('-')?;
        let (count, ending) = end.split_at_checked(5)?;
        let is_number = |text: &str| text.len() == 5 && text.bytes().all(|c| c.is_ascii_digit());
        let is_split = is_number(number) && is_number(count) && ending.starts_with(".gguf");
        Some(Self {
            stem,
            count: count.parse().ok().filter(|&count| is_split && count > 0)?,
            ending,
        })
    }

    fn all(&self) -> impl Iterator<Item = String> {
        let Self {
            stem,
            count,
            ending,
        } = *self;
        (1..=count).map(move |number| format!("{stem}-{number:05}-of-{count:05}{ending}"))
    }
}

/// The files of the set that `path` belongs to, in order. There is at least one.
pub fn split_paths(path: &Path) -> Vec<PathBuf> {
    match path.to_str().and_then(SplitName::parse) {
        Some(split) => split.all().map(PathBuf::from).collect(),
        None => vec![path.to_owned()],
    }
}

/// One quantisation of a model.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Variant {
    /// A word such as `Q4_K_M`, or the file's name if no word tells it from the others.
    pub tag: String,
    /// One file, or a split set in order.
    pub files: Vec<String>,
    /// The name without its extension and its number in a set.
    stem: String,
}

impl Variant {
    /// The models among these files.
    pub fn all_in(names: &[String]) -> Vec<Self> {
        let mut variants = Vec::new();
        let mut stems = BTreeSet::new();
        for name in names {
            let Some(stem) = name.strip_suffix(".gguf").filter(|_| is_model(name)) else {
                continue;
            };
            let (stem, files) = match SplitName::parse(name) {
                Some(split) => (split.stem, split.all().collect()),
                None => (stem, vec![name.clone()]),
            };
            if stems.insert(stem) {
                variants.push(Self {
                    tag: tag_in(stem).unwrap_or(stem).to_owned(),
                    files,
                    stem: stem.to_owned(),
                });
            }
        }

        let tags = Vec::from_iter(variants.iter().map(|variant| variant.tag.to_uppercase()));
        for (variant, tag) in variants.iter_mut().zip(&tags) {
            if tags.iter().filter(|other| *other == tag).count() > 1 {
                variant.tag = variant.stem.clone();
            }
        }
        variants
    }

    /// The one variant that `wanted` stands for. It is a tag, the end of one, or a file's name, in
    /// any case. Without it, there must be only one variant.
    pub fn choose<'a>(variants: &'a [Self], wanted: Option<&str>) -> Option<&'a Self> {
        let wanted = wanted.unwrap_or_default().to_uppercase();
        let only = |matches: &dyn Fn(&Self) -> bool| {
            let found = Vec::from_iter(variants.iter().filter(|variant| matches(variant)));
            (found.len() == 1).then(|| found[0])
        };
        let is_named = |variant: &Self| {
            let mut names = variant.files.iter().chain([&variant.tag, &variant.stem]);
            wanted.is_empty() || names.any(|name| name.to_uppercase() == wanted)
        };
        let ends_with_it = |variant: &Self| {
            let stem = variant.stem.to_uppercase();
            let before = stem.strip_suffix(&wanted);
            before.is_some_and(|before| before.ends_with(['-', '.', '_', '/']))
        };
        only(&is_named).or_else(|| only(&ends_with_it))
    }

    pub fn is_supported(&self) -> bool {
        let tag = tag_in(&self.stem).unwrap_or_default().to_uppercase();
        let tag = tag.trim_start_matches("UD-");
        !UNSUPPORTED_TAGS.iter().any(|start| tag.starts_with(start))
    }
}

/// A repository may also have a projector for images, a draft model or an importance matrix.
fn is_model(path: &str) -> bool {
    let name = path.rsplit('/').next().unwrap_or(path).to_lowercase();
    let is_companion = COMPANIONS.iter().any(|start| name.starts_with(start));
    !is_companion && !name.contains("mmproj") && !name.contains("imatrix.")
}

/// The end of a name from the last word that names a type, such as `Q4_K_M` or `UD-Q4_K_XL`.
fn tag_in(stem: &str) -> Option<&str> {
    let is_type = |rest: &str| {
        let starts = ["Q", "IQ", "TQ", "F", "FP", "BF", "MXFP", "NVFP"];
        let rest = rest.to_uppercase();
        let mut after_start = starts.iter().filter_map(|start| rest.strip_prefix(start));
        after_start.any(|digits| digits.starts_with(|c: char| c.is_ascii_digit()))
    };
    let word_starts = stem
        .rmatch_indices(['-', '.', '_', '/'])
        .map(|(at, _)| at + 1);
    let start = word_starts.chain([0]).find(|&at| is_type(&stem[at..]))?;
    let with_prefix = stem[..start].strip_suffix("UD-").map(str::len);
    Some(&stem[with_prefix.unwrap_or(start)..])
}

/// The variants that a user must choose from.
#[derive(Debug)]
pub struct Choices {
    /// The repository or the folder.
    pub model: String,
    /// What the user asked for, which stands for no one variant.
    pub wanted: Option<String>,
    /// The smallest comes first.
    pub choices: Vec<Choice>,
    /// The model in the smallest variant that can be read, and that variant's size. A plan for it
    /// says how much memory the model needs beside its weights.
    pub sample: Option<(ModelSpec, Bytes)>,
}

#[derive(Debug)]
pub struct Choice {
    pub variant: Variant,
    pub size: Option<Bytes>,
    /// Whether it would fit, once that is known.
    pub fits: Option<bool>,
}

impl Choice {
    pub fn new(variant: Variant, size: Option<Bytes>) -> Self {
        Self {
            variant,
            size,
            fits: None,
        }
    }
}

impl Choices {
    pub fn new(model: &str, wanted: Option<&str>, mut choices: Vec<Choice>) -> Self {
        choices.sort_by_key(|choice| choice.size);
        Self {
            model: model.to_owned(),
            wanted: wanted.map(str::to_owned),
            choices,
            sample: None,
        }
    }

    pub fn smallest_supported(&self) -> Option<(&Variant, Bytes)> {
        let mut supported = self.choices.iter().filter(|own| own.variant.is_supported());
        supported.find_map(|choice| Some((&choice.variant, choice.size?)))
    }
}

impl fmt::Display for Choices {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let model = &self.model;
        match &self.wanted {
            _ if self.choices.is_empty() => return write!(f, "{model} has no GGUF files"),
            Some(wanted) => write!(f, "{wanted:?} is not one of the GGUF files of {model}")?,
            None => write!(f, "{model} has several GGUF files")?,
        }
        write!(f, "; choose one with --model {model}:TAG")?;
        let tags = self.choices.iter().map(|choice| choice.variant.tag.len());
        let width = tags.max().unwrap_or_default();
        for choice in &self.choices {
            let size = choice.size.map(|size| size.to_string()).unwrap_or_default();
            let verdict = match choice.fits {
                _ if !choice.variant.is_supported() => "not supported",
                Some(true) => "fits",
                Some(false) => "does not fit",
                None => "",
            };
            let line = format!("{:width$}  {size:>10}  {verdict}", choice.variant.tag);
            write!(f, "\n  {}", line.trim_end())?;
        }
        Ok(())
    }
}
