"""One module per public function; the only place where the packages below meet."""
