"""Operations on numpy and scipy arrays that several packages use."""
