// A step, as layout.rs writes it. An offset counts words from the start of the plan.

struct Row {
  int position;
  int slot;  // Its place in the KV cache, or -1 for none.
  int frequencies;
  int first_piece;
  int pieces;
};

// An equal part of the keys that one row sees.
struct Piece {
  int row;
  int position;
  int blocks;
  int index;
  int count;  // Zero if the piece is unused.
};
