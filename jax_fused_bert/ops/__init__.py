"""The ops: each has a public function, its checks and the reference that defines it."""
