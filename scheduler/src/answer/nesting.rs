//! Follows a JSON text letter by letter.

/// How deep in objects and arrays a JSON text is.
#[derive(Default)]
pub struct Nesting {
    pub depth: usize,
    pub in_string: bool,
    escaped: bool,
}

impl Nesting {
    /// Returns the depth after `letter`.
    pub fn push(&mut self, letter: char) -> usize {
        if self.escaped {
            self.escaped = false;
            return self.depth;
        }
        match (letter, self.in_string) {
            ('\\', true) => self.escaped = true,
            ('"', _) => self.in_string = !self.in_string,
            ('{' | '[', false) => self.depth += 1,
            ('}' | ']', false) => self.depth = self.depth.saturating_sub(1),
            _ => {}
        }
        self.depth
    }
}
