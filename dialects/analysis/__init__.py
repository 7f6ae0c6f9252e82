"""What passes and code generation must see alike: buffers, merged calls and what collectives carry."""
