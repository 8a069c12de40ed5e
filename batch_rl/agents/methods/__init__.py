"""Published methods, one to a file.

They use the public interface, and so are examples for your own. Write `@gin.configurable` where they have `@bindable`.
"""
