from fizzbuzz import fizzbuzz

assert [fizzbuzz(n) for n in (1, 3, 10, 45)] == ["1", "Fizz", "Buzz", "FizzBuzz"]
