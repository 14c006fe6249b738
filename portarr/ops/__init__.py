"""Operations: each one's argument checks, generic body and gradient rule."""
