"""Operations: their argument checks and their generic forms."""
