"""Operations that are made of those in `portarr.ops` and of fused formulas."""
