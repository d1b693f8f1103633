mod program;
mod semantics;
